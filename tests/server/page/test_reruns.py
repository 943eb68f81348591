"""Comparing a reply with a rerun of its turn."""

import re

from playwright.sync_api import expect

from tests.server.process import wait_until

from .using import FEED, MARKUP, answer_with, ask, button, dictate, feed, rerun, serve_model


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
    page.evaluate(FEED)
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
