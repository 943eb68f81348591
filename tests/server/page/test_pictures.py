"""Attaching pictures, and what the page says of those that the model does not get."""

import re

import pytest
from playwright.sync_api import expect

from dflash2_mlx.server.http.responding import LEFT_OUT_HEADER
from tests.images.seeing import FILES, data_url, encoded, noise, save_seeing
from tests.server.process import serving

from .using import (
    CHAT,
    MODELS,
    allow_pictures,
    answer_with,
    ask,
    begin_fed_reply,
    button,
    choose,
    pictures_in,
    reload,
    watched,
)

SMALL = FILES[0].read_bytes()
BMP = b"BM" + bytes(60)

_PASTE = """(bytes) => {
  const clipboardData = new DataTransfer();
  clipboardData.items.add(new File([new Uint8Array(bytes)], "shot.png", { type: "image/png" }));
  const paste = new ClipboardEvent("paste", { clipboardData, bubbles: true });
  document.activeElement.dispatchEvent(paste);
}"""


def test_a_picture_for_a_text_model_is_refused_at_once(page):
    expect(page.locator("#model")).not_to_be_empty()
    expect(button(page, "Attach a picture")).to_be_hidden()
    page.evaluate(_PASTE, list(SMALL))
    expect(page.get_by_role("alert")).to_contain_text("cannot read pictures")
    expect(page.locator("img")).to_have_count(0)


def test_a_picture_waits_in_the_box_if_the_model_has_changed_to_a_text_model(page):
    allow_pictures(page)
    choose(page, shot=SMALL)
    page.unroute(MODELS)
    page.get_by_label("Message").fill("What is it?")
    button(page, "Send").click()
    expect(page.get_by_role("status")).to_contain_text("cannot read pictures")
    expect(page.get_by_label("Message")).to_have_value("What is it?")
    expect(button(page, "Send")).to_be_disabled()
    button(page, "Remove picture 1").click()
    expect(page.get_by_role("status")).to_be_hidden()
    expect(button(page, "Send")).to_be_enabled()


def test_each_file_that_the_server_cannot_read_is_named_at_once(page):
    allow_pictures(page)
    choose(page, scan=BMP, shot=SMALL, torn=SMALL[:20], empty=b"")
    expect(page.get_by_role("alert")).to_contain_text(
        re.compile("scan is not a PNG, JPEG, WebP or GIF.*torn is damaged.*empty is not")
    )
    expect(button(page, "Remove picture")).to_have_count(1)


def test_each_picture_shows_a_cross_and_a_double_click_removes_one(page):
    allow_pictures(page)
    pictures = {name: SMALL + name.encode() for name in "abc"}
    choose(page, **pictures)
    expect(button(page, "Remove picture").locator(".cross:visible")).to_have_count(3)
    page.locator(".cross").first.dblclick(delay=30)
    answer_with(page, "Yes")
    assert pictures_in(ask(page, "hi")) == [data_url(pictures[name]) for name in "bc"]


def test_a_reply_says_how_many_earlier_pictures_the_server_left_out(page):
    allow_pictures(page)
    answer_with(page, "Yes")
    choose(page, a=SMALL, b=SMALL)
    ask(page, "one")
    page.unroute_all()  # the real model reads no pictures
    ask(page, "two")
    reload(page)
    expect(page.locator(".left-out")).to_have_text(
        ["", "The model did not get 2 earlier pictures of this chat for this reply."]
    )


def test_a_picture_left_out_is_reported_before_the_first_token(page):
    begin_fed_reply(page, headers={LEFT_OUT_HEADER: "1"})
    expect(page.get_by_text("did not get 1 earlier picture of")).to_be_visible()
    expect(page.locator(".outcome")).to_contain_text("Reading the prompt")


@pytest.fixture(scope="module")
def seeing_url(browser, vision_extra, tmp_path_factory):
    model = save_seeing(tmp_path_factory.mktemp("seeing"), "qwen3_5")
    with serving("--model", model, "--max-tokens", 4, "--max-image-pixels", 4096) as url:
        yield url


@pytest.fixture
def seeing(browser, seeing_url):
    """The page of a server that really reads pictures."""
    with browser.new_page() as page, watched(page, seeing_url):
        page.goto(seeing_url)
        expect(button(page, "Attach a picture")).to_be_visible()
        yield page


def test_pictures_are_attached_or_pasted_and_stay_in_the_history(seeing):
    with seeing.expect_file_chooser() as chooser:
        button(seeing, "Attach a picture").click()
    chooser.value.set_files(FILES[0])
    expect(button(seeing, "Remove picture")).to_have_count(1)
    seeing.evaluate(_PASTE, list(FILES[1].read_bytes()))
    ask(seeing, "")
    expect(seeing.locator(".outcome")).to_contain_text("Drafting on")

    reload(seeing)
    expect(seeing.locator("article img")).to_have_count(2)
    body = ask(seeing, "And?")
    assert body["messages"][-1]["content"] == "And?"
    assert pictures_in(body) == [data_url(file.read_bytes()) for file in FILES]
    expect(seeing.locator(".outcome")).to_have_count(2)
    expect(seeing.get_by_text("did not get")).to_have_count(0)


def test_every_format_passes_and_a_refusal_names_the_picture_by_its_number(seeing):
    files = {kind: encoded(noise(), kind) for kind in ("JPEG", "WEBP", "GIF")}
    choose(seeing, **files, thread=encoded(noise(width=300, height=1)))
    ask(seeing, "hi")
    expect(seeing.get_by_role("alert")).to_contain_text("Picture 4 cannot be used. It is 300 by 1")
    button(seeing, "Remove picture 4").click()
    assert len(pictures_in(ask(seeing, "hi"))) == 3
    expect(seeing.locator(".outcome")).to_contain_text("Drafting on")


def test_a_full_context_is_told_from_a_message_with_pictures_that_is_too_long(seeing):
    answer_with(seeing, "x" * 9000)
    ask(seeing, "one")
    seeing.unroute(CHAT)
    choose(seeing, shot=SMALL)
    ask(seeing, "two")
    expect(seeing.get_by_role("alert")).to_contain_text("New chat")
    ask(seeing, "x" * 9000)
    expect(seeing.get_by_role("alert")).to_contain_text("fewer or smaller pictures")
