"""What outlasts a reload, and what does not outlast the tab."""

from playwright.sync_api import expect

from .using import (
    DONE,
    MARKUP,
    answer_with,
    ask,
    begin_fed_reply,
    delta,
    feed,
    opened,
    script,
    watched,
)

_REFUSE_STORAGE = """Object.defineProperty(window, "sessionStorage", {
  get() { throw new DOMException("Access is denied", "SecurityError"); },
})"""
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
