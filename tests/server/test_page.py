"""The page, in a real browser."""

import json
import re
import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.images.seeing import FILES, data_url, save_seeing
from tests.server.process import serving, wait_until
from tests.support.tiny import save_drafter, save_target

KEY = "open-sesame"
CHAT = "**/v1/chat/completions"
MODELS = "**/v1/models"
DONE = "[DONE]"
DESKTOP, PHONE = {"width": 900, "height": 700}, {"width": 375, "height": 667}
MARKUP = '<img src="x" onerror="document.title = 1"><b>bold</b> &amp;'
_ON_PATH = ["chromium", "chromium-browser", "google-chrome", "google-chrome-stable"]
_ON_A_MAC = [
    f"/Applications/{name}.app/Contents/MacOS/{name}" for name in ("Google Chrome", "Chromium")
]

# Stands in for the chat route, so that a test says when each chunk arrives.
_FEED = """() => {
  const realFetch = window.fetch;
  window.fetch = async (path, options) => {
    if (!path.endsWith("completions")) return realFetch(path, options);
    const start = (stream) => {
      options.signal.onabort = () => stream.error(options.signal.reason);
      window.feed = (data) => stream.enqueue(new TextEncoder().encode(`data: ${data}\\n\\n`));
    };
    return new Response(new ReadableStream({ start }));
  };
}"""
_TWO_FRAMES = "() => new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))"
_REFUSE_STORAGE = """Object.defineProperty(window, "sessionStorage", {
  get() { throw new DOMException("Access is denied", "SecurityError"); },
})"""
_FILL_STORAGE = """() => {
  for (let size = 2 ** 23, name = 0; size >= 1; ) {
    try { sessionStorage.setItem(name++, "x".repeat(size)); } catch { size /= 2; }
  }
}"""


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
def shared_tab(browser):
    """A new one for each test would double their time."""
    return browser.new_page()


@pytest.fixture
def tab(shared_tab, url):
    shared_tab.set_viewport_size(DESKTOP)
    with watched(shared_tab, url):
        yield shared_tab
    shared_tab.unroute_all()
    shared_tab.evaluate("onpagehide = null; sessionStorage.clear()")


@contextmanager
def watched(tab, url):
    """Checks that no script fails and no request goes abroad."""
    errors, asked = [], []
    tab.on("pageerror", lambda error: errors.append(error))
    tab.on("request", lambda request: asked.append(request.url))
    yield
    assert errors == []
    assert [address for address in asked if not address.startswith(f"{url}/")] == []


@pytest.fixture
def page(tab, url):
    return opened(tab, url)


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


def begin_fed_reply(page, question="hi"):
    """The reply stays open, and has only what `feed` gives it."""
    page.evaluate(_FEED)
    page.get_by_label("Message").fill(question)
    page.keyboard.press("Enter")
    wait_until(lambda: page.evaluate("'feed' in window"))


def feed(page, text):
    page.evaluate("data => feed(data)", json.dumps(delta(content=text)))
    page.evaluate(_TWO_FRAMES)


def serve_model(page, **changes):
    """As if the server had been restarted with other flags."""
    card = {"id": "other", "max_context": 4096, "may_draft": True, "drafts": True} | changes
    page.route(MODELS, lambda route: route.fulfill(json={"data": [card]}))


def come_back_to(page):
    page.evaluate("dispatchEvent(new Event('focus'))")


def height(locator):
    return locator.bounding_box()["height"]


def scrolled(page):
    """The pixels of the chat above the view, and below it."""
    return page.locator("main").evaluate(
        "chat => [chat.scrollTop, chat.scrollHeight - chat.scrollTop - chat.clientHeight]"
    )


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
    button(page, "New chat").press("Enter")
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
            button(page, how).press("Enter")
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


@pytest.mark.parametrize("key", ["wrong", f"\u201c{KEY}\u201d"], ids=["plain", "curly quotes"])
def test_a_wrong_key_is_asked_for_again(tab, url, key):
    tab.goto(url)
    enter_key(tab, key)
    expect(tab.get_by_role("alert")).to_have_text("The key is wrong.")
    enter_key(tab, KEY)
    expect(tab.locator("#model")).not_to_be_empty()
    expect(tab.get_by_role("alert")).to_be_hidden()


def test_it_says_that_the_model_is_loading_and_becomes_ready(page):
    loading = {"error": {"code": "loading", "message": "Try again shortly."}}
    page.route(MODELS, lambda route: route.fulfill(status=503, json=loading))
    page.reload()
    expect(page.get_by_role("status")).to_contain_text("The model is loading")
    expect(button(page, "Send")).to_be_disabled()
    page.get_by_label("Message").fill("Early")
    page.keyboard.press("Enter")
    page.unroute(MODELS)
    expect(button(page, "Send")).to_be_enabled()
    expect(page.get_by_role("status")).to_be_hidden()
    expect(page.locator("#model")).not_to_be_empty()
    expect(page.get_by_label("Message")).to_have_value("Early")


def test_it_waits_for_a_server_that_has_gone(page):
    page.route(MODELS, lambda route: route.abort())
    page.get_by_label("Message").fill("Anyone?")
    page.keyboard.press("Enter")
    expect(page.get_by_role("status")).to_contain_text("does not answer")
    expect(page.get_by_label("Message")).to_have_value("Anyone?")
    serve_model(page)
    expect(page.locator("#model")).to_have_text("other")
    expect(page.get_by_role("status")).to_be_hidden()


@pytest.mark.parametrize("how", ["Escape", "reload"])
def test_a_question_stopped_before_its_first_token_is_kept(page, how):
    begin_fed_reply(page, "The question")
    page.keyboard.type("word")
    if how == "Escape":
        page.keyboard.press(how)
    else:
        page.reload()
    expect(page.get_by_label("Message")).to_have_value("The question\nword")
    expect(page.locator("article")).to_have_count(0)


def test_a_reload_keeps_the_chat_the_key_and_unsent_text(page):
    script(page, delta(reasoning_content="Hm"), delta(True, content=MARKUP), DONE)
    ask(page, MARKUP)
    page.get_by_label("Drafting").uncheck()
    page.get_by_label("Message").fill("Unsent")
    before = page.locator("main").inner_html()
    page.reload()
    expect(page.locator("#model")).not_to_be_empty()
    expect(page.get_by_label("Message")).to_have_value("Unsent")
    assert page.locator("main").inner_html() == before
    body = ask(page, "two")
    assert [message["content"] for message in body["messages"]] == [MARKUP, MARKUP, "two"]
    assert body["block_size"] == 1
    assert page.evaluate("[localStorage.length, document.cookie]") == [0, ""]


def test_a_reload_keeps_half_a_reply(page):
    begin_fed_reply(page)
    feed(page, "So far")
    page.reload()
    expect(page.locator(".answer")).to_have_text("So far")
    expect(page.locator(".outcome")).to_contain_text("stopped")


def test_the_page_works_without_storage(browser, url):
    with browser.new_page() as tab, watched(tab, url):
        tab.add_init_script(_REFUSE_STORAGE)
        answer_with(opened(tab, url), "Yes")
        ask(tab, "one")
        assert len(ask(tab, "two")["messages"]) == 3


def test_full_storage_keeps_no_outdated_chat(page):
    answer_with(page, "Yes")
    ask(page, "one")
    page.evaluate(_FILL_STORAGE)
    assert len(ask(page, "two")["messages"]) == 3
    expect(page.get_by_role("alert")).to_be_hidden()
    page.reload()
    expect(page.locator("#model")).not_to_be_empty()
    expect(page.locator("article")).to_have_count(0)


def test_a_stored_chat_of_another_shape_is_dropped(page):
    page.evaluate("""onpagehide = null; sessionStorage["dflash2.turns"] = '[{"reply": {}}]'""")
    page.reload()
    answer_with(page, "Yes")
    assert len(ask(page, "one")["messages"]) == 1


def test_a_long_reply_is_laid_out_by_the_frame_and_in_short_blocks(page):
    words = [f"{n}\n\n " if n % 10 == 0 else f"{n} " for n in range(1, 1002)]
    script(page, *[delta(n % 2 == 0, content=word) for n, word in enumerate(words)], DONE)
    devtools = page.context.new_cdp_session(page)
    devtools.send("Performance.enable")
    ask(page, "hi")
    metrics = devtools.send("Performance.getMetrics")["metrics"]
    assert next(each["value"] for each in metrics if each["name"] == "LayoutCount") < 100
    assert max(map(len, page.locator(".answer > div").all_text_contents())) < 1100
    page.locator(".answer").select_text()
    assert page.evaluate("getSelection().toString()") == "".join(words)


def test_a_server_without_a_drafter_is_not_said_to_draft(page):
    serve_model(page, may_draft=False, drafts=False)
    answer_with(page, "Yes")
    ask(page, "hi")
    expect(page.locator(".outcome")).to_contain_text("Drafting off")
    expect(page.get_by_label("Drafting")).to_be_disabled()
    expect(page.get_by_label("Drafting")).not_to_be_checked()
    expect(page.get_by_text("no drafter")).to_be_visible()
    expect(button(page, "Rerun")).to_have_count(0)


def test_drafting_can_be_turned_on_where_the_default_is_off(page):
    serve_model(page, drafts=False)
    come_back_to(page)
    expect(page.get_by_label("Drafting")).not_to_be_checked()
    page.get_by_label("Drafting").check()
    answer_with(page, "Yes")
    assert ask(page, "hi")["block_size"] == "auto"


def test_the_name_follows_a_restart(page):
    serve_model(page, id="second")
    answer_with(page, "Yes")
    ask(page, "hi")
    expect(page.locator("#model")).to_have_text("second")
    serve_model(page, id="third")
    come_back_to(page)
    expect(page.locator("#model")).to_have_text("third")


def test_a_double_click_on_send_sends(page):
    page.evaluate(_FEED)
    page.get_by_label("Message").fill("hi")
    button(page, "Send").dblclick(delay=30)
    page.evaluate(_TWO_FRAMES)
    expect(button(page, "Stop")).to_be_visible()
    expect(page.locator(".question")).to_have_text("hi")


def test_a_double_click_on_stop_stops(page):
    begin_fed_reply(page)
    button(page, "Stop").dblclick(delay=30)
    expect(page.get_by_label("Message")).to_have_value("hi")
    expect(button(page, "Send")).to_be_visible()


def test_a_full_context_points_to_new_chat(page):
    answer_with(page, "x" * 9000)
    ask(page, "one")
    page.unroute(CHAT)
    ask(page, "two")
    expect(page.get_by_role("alert")).to_contain_text("New chat")
    expect(page.get_by_role("alert")).not_to_contain_text("Shorten")
    button(page, "New chat").click()
    expect(page.get_by_label("Message")).to_have_value("two")


def test_a_reply_that_fills_the_context_points_to_new_chat(page):
    serve_model(page, max_context=50)
    cut = {"choices": [{"delta": {}, "finish_reason": "length"}]}
    script(page, delta(content="a"), cut, {"choices": [], "usage": {"total_tokens": 50}}, DONE)
    ask(page, "hi")
    expect(page.locator(".outcome")).to_contain_text("New chat")


def test_a_phone_has_room_for_the_chat(page):
    page.set_viewport_size(PHONE)
    assert height(page.locator("main")) > 0.78 * PHONE["height"]
    assert page.evaluate("document.documentElement.scrollWidth") == PHONE["width"]


def test_the_box_grows_with_its_text_up_to_a_limit(page):
    box, heights = page.get_by_label("Message"), []
    for lines in (0, 5, 200, 0):
        box.fill("    return x\n" * lines)
        heights.append(height(box))
    assert heights[3] == heights[0] < heights[1] < heights[2] < DESKTOP["height"] / 2


@pytest.mark.parametrize("how", ["wheel", "drag"])
def test_scrolling_up_a_little_stays_until_the_reader_returns(page, how):
    begin_fed_reply(page)
    feed(page, "line\n" * 100)
    start, _ = scrolled(page)
    page.locator("main").hover()
    for step in (1, 2, 3):
        if how == "wheel":
            page.mouse.wheel(0, -4)
        else:
            page.locator("main").evaluate("chat => chat.scrollBy(0, -4)")
        page.evaluate(_TWO_FRAMES)
        feed(page, "line\n")
        assert scrolled(page)[0] == start - 4 * step
    page.locator("main").evaluate("chat => chat.scrollBy(0, 1000)")
    page.get_by_label("Message").fill("The box\ngrows\nmeanwhile")
    feed(page, "line\n" * 10)
    assert scrolled(page)[1] == 0


_RETURN_AND_TYPE = """() => {
  document.querySelector("main").scrollBy(0, 1000);
  const box = document.querySelector("#message");
  box.value = "The box\\ngrows\\nmeanwhile";
  box.dispatchEvent(new Event("input"));
}"""


def test_a_return_to_the_end_counts_though_the_box_grows_in_the_same_frame(page):
    begin_fed_reply(page)
    feed(page, "line\n" * 100)
    page.locator("main").evaluate("chat => chat.scrollBy(0, -12)")
    page.evaluate(_TWO_FRAMES)
    page.evaluate(_RETURN_AND_TYPE)
    feed(page, "line\n" * 10)
    assert scrolled(page)[1] == 0


def test_a_rerun_has_the_earlier_history_and_stays_out_of_the_later(page):
    answer_with(page, "First", speed=30)
    bodies = [ask(page, question) for question in ("one", "two", "three")]
    answer_with(page, MARKUP, speed=12)
    turn = page.locator("article").nth(1)
    assert rerun(page, turn, "Rerun without drafts") == bodies[1] | {"block_size": 1}
    page.reload()
    expect(turn.locator(".speeds > div")).to_have_text(
        [re.compile(r"Drafted\s*30.0"), re.compile(r"Plain\s*12.0")]
    )
    expect(turn.locator(".verdict")).to_contain_text(re.compile(r"2\.50.*different text"))
    assert turn.locator(".rerun .answer").text_content() == MARKUP
    said = [message["content"] for message in ask(page, "four")["messages"]]
    assert said == ["one", "First", "two", "First", "three", "First", "four"]


def test_a_plain_reply_is_rerun_with_drafts(page):
    dictate(page, "Forced.")
    page.get_by_label("Drafting").uncheck()
    ask(page, "hi")
    assert "block_size" not in rerun(page, page, "Rerun with drafts")
    expect(page.locator(".verdict")).to_contain_text("the plain speed")
    assert page.locator(".rerun .draft").count() > 0 == page.locator(".reply .draft").count()


def test_a_stopped_rerun_gives_no_ratio(page):
    answer_with(page, "Yes")
    ask(page, "hi")
    page.evaluate(_FEED)
    button(page, "Rerun").dblclick()
    wait_until(lambda: page.evaluate("'feed' in window"))
    feed(page, "Y")
    page.keyboard.press("Escape")
    expect(page.locator(".verdict")).to_have_text("The rerun stopped before its end.")
    expect(button(page, "Rerun")).to_be_enabled()


def test_a_reply_is_not_compared_with_another_model(page):
    answer_with(page, "Yes")
    ask(page, "hi")
    serve_model(page)
    button(page, "Rerun").click()
    expect(page.get_by_role("alert")).to_contain_text("has changed")
    expect(page.locator(".comparison")).to_have_count(0)
    expect(button(page, "Rerun")).to_have_count(0)


_PASTE = """(bytes) => {
  const clipboardData = new DataTransfer();
  clipboardData.items.add(new File([new Uint8Array(bytes)], "shot.png", { type: "image/png" }));
  const paste = new ClipboardEvent("paste", { clipboardData, bubbles: true });
  document.activeElement.dispatchEvent(paste);
}"""


def test_a_picture_for_a_text_model_is_refused_and_comes_back(page):
    expect(button(page, "Attach a picture")).to_be_hidden()
    page.evaluate(_PASTE, list(FILES[0].read_bytes()))
    expect(button(page, "Remove picture")).to_have_count(1)
    button(page, "Send").click()
    expect(page.get_by_role("alert")).to_contain_text("not images")
    button(page, "Remove picture 1").click()
    expect(page.locator("img")).to_have_count(0)


def test_pictures_are_attached_or_pasted_and_stay_in_the_history(browser, vision_extra, tmp_path):
    with serving("--model", save_seeing(tmp_path, "qwen3_5"), "--max-tokens", 4) as url:
        page = browser.new_page()
        page.goto(url)
        with page.expect_file_chooser() as chooser:
            button(page, "Attach a picture").click()
        chooser.value.set_files(FILES[0])
        expect(button(page, "Remove picture")).to_have_count(1)
        page.evaluate(_PASTE, list(FILES[1].read_bytes()))
        expect(button(page, "Remove picture")).to_have_count(2)
        button(page, "Send").click()
        expect(page.locator(".outcome")).to_contain_text("Drafting on")
        expect(button(page, "Send")).to_be_visible()

        page.reload()
        expect(page.locator("article img")).to_have_count(2)
        page.get_by_label("Message").fill("And?")
        with page.expect_response(CHAT) as sent:
            button(page, "Send").click()
        first, _, second = sent.value.request.post_data_json["messages"]
        assert sent.value.ok and second["content"] == "And?"
        urls = [part["image_url"]["url"] for part in first["content"][:2]]
        assert urls == [data_url(file.read_bytes()) for file in FILES]
        page.close()
