"""The page, in a real browser."""

import json
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.server.process import serving
from tests.support.tiny import save_drafter, save_target

KEY = "open-sesame"
CHAT = "**/v1/chat/completions"
MARKUP = '<img src="x" onerror="document.title = 1"><b>bold</b> &amp;'
_ON_PATH = ["chromium", "chromium-browser", "google-chrome", "google-chrome-stable"]
_ON_A_MAC = [
    f"/Applications/{name}.app/Contents/MacOS/{name}" for name in ("Google Chrome", "Chromium")
]


@pytest.fixture(scope="module")
def browser():
    found = next(filter(None, map(shutil.which, [*_ON_PATH, *_ON_A_MAC])), None)
    if found is None:
        pytest.skip("no Chromium or Chrome is installed")
    with sync_playwright() as playwright:
        # Playwright itself turns off the browser's updates, sync and background requests.
        flags = ["--disable-gpu", "--disable-quic"]
        yield playwright.chromium.launch(executable_path=found, args=flags)


@pytest.fixture(scope="module")
def url(browser, tmp_path_factory):
    folder = tmp_path_factory.mktemp("page")
    pair = ["--model", save_target(folder / "t"), "--draft-model", save_drafter(folder / "d")]
    with serving(*pair, "--api-key", KEY, "--max-tokens", 24, "--block-size", 4) as url:
        yield url


@pytest.fixture(scope="module")
def tab(browser):
    return browser.new_page()


@pytest.fixture
def page(tab, url):
    """Past the key's form. Afterwards, checks that no script failed and no request went abroad."""
    errors, asked = [], []
    tab.on("pageerror", lambda error: errors.append(error))
    tab.on("request", lambda request: asked.append(request.url))
    tab.goto(url)
    enter_key(tab, KEY)
    expect(tab.get_by_label("Message")).to_be_focused()
    expect(tab.get_by_label("API key")).to_be_hidden()
    yield tab
    tab.unroute(CHAT)
    assert errors == []
    assert [address for address in asked if not address.startswith(f"{url}/")] == []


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
    expect(page.get_by_role("button", name="Send")).to_be_visible(timeout=60_000)
    return body


def add_to_requests(page, **fields):
    page.route(CHAT, lambda route: route.continue_(post_data=route.request.post_data_json | fields))


def dictate(page, text):
    """A schema makes the random model answer with `text`, in quotes."""
    form = {"type": "json_schema", "json_schema": {"name": "text", "schema": {"const": text}}}
    add_to_requests(page, response_format=form, enable_thinking=False, max_tokens=100)


def script(page, *chunks):
    body = ": keep-alive\n\n" + "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks)
    page.route(CHAT, lambda route: route.fulfill(content_type="text/event-stream", body=body))


def delta(from_draft=False, **fields):
    drafting = {"from_draft": from_draft, "tokens_per_second": 41.26, "acceptance_length": 3.5}
    return {"choices": [{"delta": fields}], "drafting": drafting}


def background(locator):
    return locator.evaluate("element => getComputedStyle(element).backgroundColor")


def test_reasoning_stands_apart_and_goes_back_until_a_new_chat(page):
    ask(page, "one")
    expect(page.locator(".reasoning")).to_be_visible()
    expect(page.locator(".outcome")).to_contain_text("token limit")
    reasoning = page.locator(".reasoning").text_content()
    assert ask(page, "two")["messages"] == [
        {"role": "user", "content": "one"},
        {"role": "assistant", "content": "", "reasoning_content": reasoning},
        {"role": "user", "content": "two"},
    ]
    page.get_by_role("button", name="New chat").press("Enter")
    assert len(ask(page, "three")["messages"]) == 1
    expect(page.locator("article")).to_have_count(1)


def test_markup_stays_text(page):
    dictate(page, MARKUP)
    ask(page, MARKUP)
    assert json.loads(page.locator(".answer").text_content()) == MARKUP
    assert page.locator(".question").text_content() == MARKUP
    expect(page.locator("main img, main b")).to_have_count(0)


def test_the_toggle_turns_drafting_off(page):
    dictate(page, "What a schema forces is drafted.")
    assert "block_size" not in ask(page, "on")
    assert float(page.locator("#acceptance").text_content()) > 2
    assert float(page.locator("#speed").text_content()) > 0
    page.get_by_label("Drafting").press("Space")
    assert ask(page, "off")["block_size"] == 1
    expect(page.locator("#acceptance")).to_have_text("1.00")
    on, off = (turn.locator(".draft").count() for turn in page.locator("article").all())
    assert on > 0 == off


def test_drafts_alone_are_coloured_in_light_and_dark(page):
    script(page, delta(content="a"), *[delta(True, content=" b")] * 2, delta(content=" c"))
    ask(page, "hi")
    own, drafted, _ = page.locator(".answer span").all()
    assert drafted.text_content() == " b b"
    assert page.locator(".meter b").all_text_contents() == ["41.3", "3.50"]
    colours = set()
    for scheme in ("dark", "light"):
        page.emulate_media(color_scheme=scheme)
        colours |= {background(drafted), background(own), background(page.locator("body"))}
    assert len(colours) == 5  # the model's own text has none in either


@pytest.mark.parametrize("how", ["Stop", "Escape", "New chat"])
def test_a_reply_can_be_stopped(page, how):
    add_to_requests(page, max_tokens=5000, logit_bias={"65": 100})
    send(page, "Go on.")
    expect(page.locator(".outcome")).to_contain_text("tokens per second", timeout=60_000)
    with page.expect_event("requestfailed"):
        if how == "Escape":
            page.keyboard.press(how)
        else:
            page.get_by_role("button", name=how).press("Enter")
    expect(page.get_by_text("stopped")).to_have_count(0 if how == "New chat" else 1)
    expect(page.get_by_role("alert")).to_be_hidden()
    expect(page.get_by_label("Message")).to_be_focused()
    script(page)
    assert len(ask(page, "Next.")["messages"]) == (1 if how == "New chat" else 3)


def test_a_refused_message_is_explained_and_given_back(page):
    ask(page, "x" * 9000)
    expect(page.get_by_role("alert")).to_contain_text("context")
    expect(page.get_by_label("Message")).to_have_value("x" * 9000)
    expect(page.locator("article")).to_have_count(0)


@pytest.mark.parametrize(
    ("ending", "shown"), [([{"error": {"message": MARKUP}}], MARKUP), ([], "connection closed")]
)
def test_a_broken_stream_keeps_its_text_and_says_why(page, ending, shown):
    script(page, delta(content="So far"), *ending)
    ask(page, "hi")
    expect(page.get_by_role("alert")).to_contain_text(shown)
    expect(page.locator(".answer")).to_have_text("So far")


def test_a_wrong_key_is_asked_for_again(page):
    page.reload()
    enter_key(page, "wrong")
    expect(page.get_by_role("alert")).to_contain_text("refused that API key")
    enter_key(page, KEY)
    expect(page.locator("#model")).not_to_be_empty()
    expect(page.get_by_role("alert")).to_be_hidden()
