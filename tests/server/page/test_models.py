"""Picking a model, waiting for it and for a long prompt, and the view of the day."""

import json
import re

import pytest
from playwright.sync_api import expect

from tests.server.process import wait_until

from .using import (
    KEY,
    MARKUP,
    PHONE,
    SECOND,
    STATUS,
    ask,
    begin_fed_reply,
    button,
    delta,
    feed,
    reload,
    script,
)

LOADING = re.compile("load=true")
NOON = 1_800_014_400


def test_a_picked_model_is_waited_for_and_answers_under_its_name(page):
    picker = page.get_by_label("Model", exact=True)
    expect(picker.locator("option").nth(1)).to_have_text(f"{SECOND} (not loaded)")
    picker.select_option(SECOND)
    reload(page)
    expect(page.get_by_role("status")).to_contain_text("waits while this model loads")
    held = []
    page.route(LOADING, lambda route: held.append(route))
    page.route(STATUS, lambda route: route.fulfill(json={"loading": f"Loading {MARKUP}."}))
    page.get_by_label("Message").fill("hi")
    page.keyboard.press("Enter")
    expect(page.locator(".outcome")).to_have_text(f"Loading {MARKUP}.")
    wait_until(lambda: page.evaluate("1") and held)[0].continue_()
    expect(page.locator(".outcome")).to_contain_text(f"{SECOND} · Drafting off", timeout=60_000)
    expect(button(page, "Send")).to_be_visible(timeout=60_000)
    expect(picker.locator("option").nth(1)).to_have_text(SECOND)
    expect(page.get_by_text("no drafter")).to_be_visible()
    page.unroute(STATUS)
    button(page, "Today").click()
    expect(page.get_by_role("heading", name=f"Today: {SECOND}")).to_be_visible()
    expect(page.locator("body i, body img")).to_have_count(0)
    assert page.request.post(
        f"{page.url}unload", headers={"x-api-key": KEY}, data={"model": SECOND}
    ).ok


def test_a_reply_names_the_model_that_answered_and_not_the_one_that_was_asked(page):
    script(page, delta(content="Yes") | {"model": "stand-in"}, "[DONE]")
    ask(page, "hi")
    expect(page.locator(".outcome")).to_contain_text("stand-in · ")


def test_a_long_prompt_has_a_bar_until_the_reply_begins(page):
    begin_fed_reply(page)
    expect(page.get_by_role("progressbar")).to_be_hidden()
    page.evaluate("feedLine(': keepalive 2048/8192')")
    expect(page.locator(".outcome")).to_have_text("Reading the prompt: 2,048 of 8,192 tokens")
    expect(page.get_by_role("progressbar")).to_have_js_property("position", 0.25)
    feed(page, "So")
    expect(page.get_by_role("progressbar")).to_be_hidden()


def a_day(page, url):
    """The server's own status, with a day and a running request put in."""
    status = page.request.get(f"{url}/status", headers={"x-api-key": KEY}).json()

    def work(speed, cached):
        counts = {"requests": 1, "generated_tokens": 9, "accepted_tokens": 5, "prompt_tokens": 4000}
        rates = {"tokens_per_second": speed, "acceptance_length": speed and speed / 10}
        return counts | rates | {"cached_tokens": cached, "saved_seconds": 600}

    steps = [work(40, 1000), work(10, 3000), work(None, 0)]
    series = [{"at": NOON + 600 * index, "work": each} for index, each in enumerate(steps)]
    model = {"name": MARKUP * 2, "totals": work(25, 2000), "series": series}
    status["today"] |= {"now": NOON + 1500, "models": [model]}
    reading = {"state": "reading", "seconds": 3, "read_tokens": 100, "tokens_to_read": 400}
    status["requests"] = [reading | {"model": MARKUP, "work": work(None, 0)}]
    return json.dumps(status)


def test_the_day_is_plotted_to_scale_and_fits_a_phone(page, url):
    day = a_day(page, url)
    page.route(STATUS, lambda route: route.fulfill(body=day))
    page.set_viewport_size(PHONE)
    button(page, "Today").click()
    expect(page.locator("#now")).to_contain_text(f"{MARKUP}: reading a prompt, 100 of 400 tokens")
    expect(page.locator("#day")).to_contain_text("2,000 of 4,000 prompt tokens were cached")
    expect(page.locator("#day")).to_contain_text("saved about 10 min")
    expected = {
        "Speed": [1, 0.25, 0],
        "Acceptance": [1, 0.25, 0],
        "Cache": [1, 1, 1, 0.25, 0.75, 0],
    }
    for name, heights in expected.items():
        plot = page.get_by_role("img", name=name)
        whole, bars = plot.bounding_box(), [x.bounding_box() for x in plot.locator("div").all()]
        assert [bar["height"] / whole["height"] for bar in bars] == pytest.approx(heights, abs=0.03)
        assert (bars[1]["x"] - bars[0]["x"]) / whole["width"] == pytest.approx(1 / 6, abs=0.01)
    assert page.locator("#day").evaluate("day => day.scrollWidth") == PHONE["width"]
    expect(page.locator("#day img")).to_have_count(0)
    expect(page.get_by_label("Message")).to_be_hidden()
    button(page, "Today").click()
    expect(page.get_by_label("Message")).to_be_visible()


def test_the_day_says_when_the_server_has_gone(page):
    page.route(STATUS, lambda route: route.abort())
    button(page, "Today").click()
    expect(page.locator("#now")).to_contain_text("does not answer")
