"""Sending, stopping, and what the page says when the server refuses or changes."""

import json

import pytest
from playwright.sync_api import expect

from .using import (
    CHAT,
    DONE,
    FEED,
    KEY,
    MARKUP,
    MODELS,
    TWO_FRAMES,
    add_to_requests,
    answer_with,
    ask,
    begin_fed_reply,
    button,
    come_back_to,
    delta,
    dictate,
    enter_key,
    script,
    send,
    serve_model,
)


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
    far = "Loading big: 3.0 GB of its 15.0 GB are read."
    loading = {"error": {"code": "loading", "message": f"{far} Try again shortly."}}
    page.route(MODELS, lambda route: route.fulfill(status=503, json=loading))
    page.reload()
    expect(page.get_by_role("status")).to_have_text(f"{far} You can send after that.")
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
    page.evaluate(FEED)
    page.get_by_label("Message").fill("hi")
    button(page, "Send").dblclick(delay=30)
    page.evaluate(TWO_FRAMES)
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


@pytest.mark.parametrize("length", [9000, 70_000], ids=["counted", "refused uncounted"])
def test_a_message_too_long_for_any_chat_does_not_point_to_new_chat(page, length):
    answer_with(page, "Yes")
    ask(page, "one")
    page.unroute(CHAT)
    ask(page, "x " * (length // 2))
    expect(page.get_by_role("alert")).to_have_text(
        "This message is too long for the model's context. Shorten it."
    )
    expect(page.locator("article")).to_have_count(1)


def test_a_history_over_the_limit_of_a_body_points_to_new_chat(page):
    answer_with(page, "Yes")
    ask(page, "one")
    refusal = {"error": {"code": "body_too_large", "message": "The body is over 32 MiB."}}
    page.route(CHAT, lambda route: route.fulfill(status=413, json=refusal))
    ask(page, "two")
    expect(page.get_by_role("alert")).to_contain_text("New chat")


def test_what_the_drafter_has_learned_is_shown_only_by_a_server_that_learns(page):
    expect(page.locator("#learned")).to_be_hidden()
    for gain, text in ((1.0, "no gain yet"), (1.124, "12% more tokens a cycle")):
        serve_model(page, learned_gain=gain)
        come_back_to(page)
        expect(page.locator("#learned")).to_contain_text(text)
