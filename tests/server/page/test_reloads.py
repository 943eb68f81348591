"""What outlasts a reload, and what does not outlast the tab."""

import json

from playwright.sync_api import expect

from tests.images.seeing import FILES, data_url

from .using import (
    DONE,
    MARKUP,
    add_to_requests,
    allow_pictures,
    answer_with,
    ask,
    begin_fed_reply,
    button,
    choose,
    delta,
    feed,
    opened,
    pictures_in,
    reload,
    script,
    send,
)

SMALL = FILES[0].read_bytes()
PHOTO = SMALL + bytes(4 * 2**20)  # a viewer ignores what follows the picture

_ON_SHELF = """(method) => new Promise((done) => {
  indexedDB.open("dflash2").onsuccess = ({ target }) => {
    const shelf = target.result.transaction("pictures", "readwrite").objectStore("pictures");
    shelf[method]().onsuccess = ({ target }) =>
      done(target.result?.map((bytes) => new TextDecoder("latin1").decode(bytes)));
  };
})"""
_REFUSE_STORAGE = """for (const name of ["sessionStorage", "indexedDB"]) {
  const get = () => { throw new DOMException("Access is denied", "SecurityError"); };
  Object.defineProperty(window, name, { get });
}"""
_FILL_STORAGE = """() => {
  for (let size = 2 ** 23, name = 0; size >= 1; ) {
    try { sessionStorage.setItem(name++, "x".repeat(size)); } catch { size /= 2; }
  }
}"""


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


def test_the_page_works_without_storage(own_tab, url):
    own_tab.add_init_script(_REFUSE_STORAGE)
    chat_with_picture(opened(own_tab, url), SMALL)
    body = ask(own_tab, "four")
    assert (len(body["messages"]), pictures_in(body)) == (7, [data_url(SMALL)])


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


def test_a_reload_marks_a_reply_of_the_real_server_as_stopped(page):
    """The browser cuts a real connection before the page goes, which it cannot do to a fed one."""
    add_to_requests(page, max_tokens=4000, logit_bias={"65": 100})
    send(page, "Go on.")
    expect(page.locator(".outcome")).to_contain_text("tokens per second", timeout=60_000)
    reload(page)
    expect(page.locator(".outcome")).to_contain_text("stopped")
    expect(page.get_by_role("alert")).to_be_hidden()


def chat_with_picture(page, picture):
    """Two turns, and a third with the picture."""
    allow_pictures(page)
    answer_with(page, "Yes")
    ask(page, "one")
    ask(page, "two")
    choose(page, photo=picture)
    ask(page, "three")


def test_a_reload_keeps_a_photo_that_the_tabs_storage_cannot_hold(page):
    chat_with_picture(page, PHOTO)
    reload(page)
    reload(page)
    expect(page.locator(".question")).to_have_text(["one", "two", "three"])
    assert pictures_in(ask(page, "four")) == [data_url(PHOTO)]


def test_what_outlasts_the_tab_is_unreadable_and_goes_after_a_week(own_tab, url):
    page = opened(own_tab, url)
    chat_with_picture(page, SMALL)
    (kept,) = page.evaluate(_ON_SHELF, "getAll")
    assert len(kept) > len(SMALL)
    assert "base64" not in kept and "PNG\r\n" not in kept
    for days, left in ((6, 1), (8, 0)):
        page.add_init_script(f"Date.now = () => new Date().getTime() + {days} * 86_400_000")
        reload(page)
        assert len(page.evaluate(_ON_SHELF, "getAll")) == left


def test_a_lost_picture_is_named_and_the_rest_of_the_chat_stays(page):
    chat_with_picture(page, SMALL)
    page.evaluate(_ON_SHELF, "clear")
    reload(page)
    expect(page.locator("article").last).to_contain_text("did not keep this picture")
    expect(button(page, "Rerun")).to_have_count(2)
    assert [each["content"] for each in ask(page, "four")["messages"]][4:] == [
        "three",
        "Yes",
        "four",
    ]


def test_without_encryption_a_picture_is_kept_only_if_the_tab_has_room(page):
    """A browser offers none to a page that came from another machine over plain HTTP."""
    page.evaluate("delete Crypto.prototype.subtle")
    chat_with_picture(page, SMALL)
    assert data_url(SMALL) in page.evaluate("sessionStorage['dflash2.turns']")
    choose(page, photo=PHOTO)
    ask(page, "four")
    reload(page)
    expect(page.locator(".question")).to_have_text(["one", "two", "three", "four"])
    expect(page.locator("article").last).to_contain_text("did not keep this picture")


def test_a_chat_stored_before_there_were_tickets_opens(page):
    def run(pieces, end):
        figures = {"model": "other", "isDrafted": end == "stopped", "speed": 9, "acceptance": 1}
        return figures | {"reasoning": [], "answer": [[each, False] for each in pieces], "end": end}

    turn = {"question": "one", "pictures": [data_url(SMALL)]}
    turn |= {"reply": run("ab", "stopped"), "rerun": run("abcd", "whole")}
    store = "turns => { onpagehide = null; sessionStorage['dflash2.turns'] = turns }"
    page.evaluate(store, json.dumps([turn]))
    reload(page)
    expect(page.locator(".reply .answer")).to_have_text("ab")
    expect(page.locator(".verdict")).to_contain_text("the same as far as it went")
    expect(page.locator(".verdict")).not_to_contain_text("plain speed")
    answer_with(page, "Yes")
    assert pictures_in(ask(page, "two")) == [data_url(SMALL)]
