"""What a user does on the page, and stand-ins for what the server says."""

import json
from contextlib import contextmanager

from playwright.sync_api import expect

from tests.server.process import wait_until

KEY = "open-sesame"
CHAT = "**/v1/chat/completions"
MODELS = "**/v1/models"
DONE = "[DONE]"
DESKTOP, PHONE = {"width": 900, "height": 700}, {"width": 375, "height": 667}
MARKUP = '<img src="x" onerror="document.title = 1"><b>bold</b> &amp;'

SECOND = "<i>second</i>"  # the server's other model, which has no drafter
STATUS = "**/status"

# Stands in for the chat route, so that a test says when each chunk arrives.
FEED = """(headers) => {
  const realFetch = (window.realFetch ??= window.fetch);
  delete window.feed;
  window.fetch = async (path, options) => {
    if (!path.endsWith("completions")) return realFetch(path, options);
    const start = (stream) => {
      options.signal.onabort = () => stream.error(options.signal.reason);
      window.fedSignal = options.signal;
      window.feedLine = (line) => stream.enqueue(new TextEncoder().encode(`${line}\\n\\n`));
      window.feed = (data) => feedLine(`data: ${data}`);
    };
    return new Response(new ReadableStream({ start }), { headers: headers ?? {} });
  };
}"""
TWO_FRAMES = "() => new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))"


@contextmanager
def watched(tab, url):
    """Checks that no script fails and no request goes abroad."""
    errors, asked = [], []
    tab.on("pageerror", lambda error: errors.append(error))
    tab.on("request", lambda request: asked.append(request.url))
    yield
    assert errors == []
    assert [address for address in asked if not address.startswith(f"{url}/")] == []


def opened(tab, url):
    """Past the key's form."""
    tab.goto(url)
    enter_key(tab, KEY)
    expect(tab.get_by_label("Message")).to_be_focused()
    expect(tab.get_by_label("API key")).to_be_hidden()
    return tab


def button(within, name):
    return within.get_by_role("button", name=name)


def enter_key(page, key):
    expect(page.get_by_label("API key")).to_be_focused()
    page.keyboard.type(key)
    page.keyboard.press("Enter")


def send(page, text):
    """Gives the request's body."""
    page.get_by_label("Message").fill(text)
    with page.expect_request(CHAT) as sent:
        page.keyboard.press("Enter")
    return sent.value.post_data_json


def ask(page, text):
    body = send(page, text)
    expect(button(page, "Send")).to_be_visible(timeout=60_000)
    return body


def rerun(page, turn, name):
    """Gives the request's body."""
    with page.expect_request(CHAT) as sent:
        button(turn, name).click()
    expect(button(page, "Send")).to_be_visible(timeout=60_000)
    return sent.value.post_data_json


def add_to_requests(page, **fields):
    page.route(CHAT, lambda route: route.continue_(post_data=route.request.post_data_json | fields))


def dictate(page, text):
    """A schema makes the random model answer with `text`, in quotes."""
    form = {"type": "json_schema", "json_schema": {"name": "text", "schema": {"const": text}}}
    add_to_requests(page, response_format=form, enable_thinking=False, max_tokens=100)


def script(page, *chunks):
    lines = [chunk if chunk == DONE else json.dumps(chunk) for chunk in chunks]
    body = ": keep-alive\n\n" + "".join(f"data: {line}\n\n" for line in lines)
    page.route(CHAT, lambda route: route.fulfill(content_type="text/event-stream", body=body))


def answer_with(page, text, **drafting):
    script(page, delta(content=text, **drafting), DONE)


def delta(from_draft=False, speed=41.26, **fields):
    drafting = {"from_draft": from_draft, "tokens_per_second": speed, "acceptance_length": 3.5}
    return {"choices": [{"delta": fields}], "drafting": drafting}


def begin_fed_reply(page, question="hi", headers=None):
    """The reply stays open, and has only what `feed` gives it."""
    page.evaluate(FEED, headers)
    page.get_by_label("Message").fill(question)
    page.keyboard.press("Enter")
    wait_until(lambda: page.evaluate("'feed' in window"))


def feed(page, text, **drafting):
    page.evaluate("data => feed(data)", json.dumps(delta(content=text, **drafting)))
    page.evaluate(TWO_FRAMES)


def serve_model(page, **changes):
    """As if the server had been restarted with other flags."""
    card = {"id": "other", "max_context": 4096, "may_draft": True, "drafts": True}
    card |= {"reads_images": False} | changes
    page.route(MODELS, lambda route: route.fulfill(json={"data": [card]}))


def come_back_to(page):
    page.evaluate("dispatchEvent(new Event('focus'))")


def reload(page):
    page.reload()
    expect(page.locator("#model")).not_to_be_empty(timeout=60_000)


def allow_pictures(page):
    serve_model(page, reads_images=True)
    come_back_to(page)
    expect(button(page, "Attach a picture")).to_be_visible()


def choose(page, **files):
    """Each keyword is a file's name, and its value the bytes. All claim to be PNG files."""
    chosen = [{"name": name, "mimeType": "image/png", "buffer": files[name]} for name in files]
    page.locator("#files").set_input_files(chosen)


def pictures_in(body):
    contents = [each["content"] for each in body["messages"] if isinstance(each["content"], list)]
    return [part["image_url"]["url"] for parts in contents for part in parts if "image_url" in part]
