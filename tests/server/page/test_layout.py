"""How the page looks and scrolls."""

import pytest

from .using import DESKTOP, DONE, PHONE, TWO_FRAMES, ask, begin_fed_reply, delta, feed, script


def height(locator):
    return locator.bounding_box()["height"]


def scrolled(page):
    """The pixels of the chat above the view, and below it."""
    return page.locator("main").evaluate(
        "chat => [chat.scrollTop, chat.scrollHeight - chat.scrollTop - chat.clientHeight]"
    )


def background(locator):
    return locator.evaluate("element => getComputedStyle(element).backgroundColor")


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
        page.evaluate(TWO_FRAMES)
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
    page.evaluate(TWO_FRAMES)
    page.evaluate(_RETURN_AND_TYPE)
    feed(page, "line\n" * 10)
    assert scrolled(page)[1] == 0
