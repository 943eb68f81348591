"""Comparing a reply with a rerun of its turn."""

import re

import pytest
from playwright.sync_api import expect

from tests.server.process import wait_until

from .using import (
    FEED,
    MARKUP,
    add_to_requests,
    answer_with,
    ask,
    begin_fed_reply,
    button,
    dictate,
    feed,
    rerun,
    send,
    serve_model,
)


def test_a_rerun_has_the_earlier_history_and_stays_out_of_the_later(page):
    answer_with(page, "First", speed=30)
    bodies = [ask(page, question) for question in ("one", "two", "three")]
    answer_with(page, MARKUP, speed=12)
    turn = page.locator("article").nth(1)
    assert rerun(page, turn, "Rerun without drafts") == bodies[1] | {"block_size": 1}
    assert len({body["seed"] for body in bodies}) == 3
    page.reload()
    expect(turn.locator(".speeds > div")).to_have_text(
        [re.compile(r"Drafted\s*30.0"), re.compile(r"Plain\s*12.0")]
    )
    expect(turn.locator(".verdict")).to_contain_text(re.compile(r"2\.50.*different text"))
    expect(turn.get_by_text("this ratio can overstate the gain")).to_be_visible()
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


def test_a_sampled_reply_is_the_same_as_its_rerun_after_a_reload(page):
    add_to_requests(page, temperature=1)
    ask(page, "hi")
    page.reload()
    add_to_requests(page, temperature=1)
    rerun(page, page, "Rerun")
    expect(page.locator(".verdict")).to_contain_text("wrote the same text")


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


def begin_fed_rerun(page):
    page.evaluate(FEED)
    button(page, "Rerun").click()
    wait_until(lambda: page.evaluate("'feed' in window"))


def stop_a_reply(page):
    begin_fed_reply(page)
    feed(page, "One", speed=90)
    feed(page, " two", speed=30)
    page.keyboard.press("Escape")


@pytest.mark.parametrize(
    ("second", "said"), [(" two three", "the same as far as it went"), (" too", "different")]
)
def test_the_rerun_of_a_stopped_reply_ends_at_its_length(page, second, said):
    stop_a_reply(page)
    begin_fed_rerun(page)
    feed(page, "One", speed=20)
    feed(page, second, speed=12)
    expect(page.locator(".verdict")).to_contain_text(re.compile(rf"2\.50.*same length.*{said}"))
    expect(button(page, "Send")).to_be_visible()
    assert page.evaluate("fedSignal.aborted")


def test_a_stopped_reply_is_timed_only_as_far_as_a_shorter_rerun(page):
    stop_a_reply(page)
    begin_fed_rerun(page)
    feed(page, "No", speed=10)
    page.evaluate("feed('[DONE]')")
    expect(page.locator(".verdict")).to_contain_text(re.compile(r"9\.00.*different"))
    expect(page.locator(".drafted .rate")).to_contain_text("90.0")


def test_a_stopped_reply_of_the_model_is_the_same_as_its_rerun(page):
    add_to_requests(page, max_tokens=4000, logit_bias={"65": 100})
    send(page, "Go on.")
    expect(page.locator(".outcome")).to_contain_text("tokens per second", timeout=60_000)
    page.keyboard.press("Escape")
    rerun(page, page, "Rerun")
    expect(page.locator(".verdict")).to_contain_text("the same as far as it went")


@pytest.mark.parametrize(("how", "text"), [("Escape", ""), ("Escape", "Y"), ("reload", "Y")])
def test_a_finished_comparison_outlasts_a_stopped_one(page, how, text):
    answer_with(page, "Yes", speed=30)
    ask(page, "hi")
    answer_with(page, "Yes", speed=12)
    rerun(page, page, "Rerun")
    finished = page.locator(".comparison").text_content()
    begin_fed_rerun(page)
    feed(page, text)
    expect(page.locator(".verdict")).to_contain_text("Running")
    if how == "Escape":
        page.keyboard.press(how)
    else:
        page.evaluate("onbeforeunload = null")  # as on an iPhone, which has no such event
        page.reload()
    expect(page.locator(".comparison")).to_have_text(finished)
