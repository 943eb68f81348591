"""`/metrics`, `/status` and the record of the day."""

import logging
from datetime import datetime

import pytest
from prometheus_client import REGISTRY
from prometheus_client.parser import text_string_to_metric_families

from dflash2_mlx.engine.job import Failed, Prefilled, Started
from dflash2_mlx.server.http.guards import Access
from dflash2_mlx.server.monitoring.day import STEP_SECONDS, Day
from dflash2_mlx.server.monitoring.work import Work

from .process import wait_until
from .scripted import CHAT, HELLO, raw_post, refusal_of, scripted_server

REPLY = "abc</think>defg"  # 9 tokens with its end: one alone, and two blocks of four
ENDED = "vllm:request_success_total"


@pytest.fixture
def server():
    with scripted_server(access=Access("key")) as server:
        server.http.headers["x-api-key"] = "key"
        server.engine.reply = REPLY
        yield server


@pytest.fixture
def by_hand():
    with scripted_server() as server:
        server.engine.reply = None
        yield server


def metrics(server):
    """Each sample's value, by its name and any label beside the model's."""
    values = {}
    for family in text_string_to_metric_families(server.http.get("/metrics").text):
        for sample in family.samples:
            assert sample.labels.pop("model_name", "scripted") == "scripted"
            values[" ".join([sample.name, *sample.labels.values()])] = sample.value
    return values


def status(server):
    return server.http.get("/status").json()


def test_metrics_and_the_day_agree_with_the_replies_usage(server):
    assert metrics(server)["vllm:generation_tokens_total"] == 0
    body = {"messages": [{"role": "user", "content": "secret"}], "model": 'secret"\n'}
    usages = [
        server.http.post(CHAT, json=body | more).json()["usage"]
        for more in ({"n": 2}, {"max_tokens": 5})
    ]
    prompt = sum(usage["prompt_tokens"] for usage in usages)
    assert sum(usage["completion_tokens"] for usage in usages) == 9 + 9 + 5
    expected = {
        "vllm:prompt_tokens_total": prompt,
        "vllm:prefix_cache_queries_total": prompt,
        "vllm:prompt_tokens_cached_total": 2,
        "vllm:prefix_cache_hits_total": 2,
        "vllm:generation_tokens_total": 23,
        "vllm:spec_decode_num_drafts_total": 5,
        "vllm:spec_decode_num_draft_tokens_total": 25,
        "vllm:spec_decode_num_accepted_tokens_total": 15,
        f"{ENDED} stop": 1,
        f"{ENDED} length": 1,
        f"{ENDED} abort": 0,
        "vllm:time_to_first_token_seconds_count": 2,
        "vllm:request_queue_time_seconds_count": 2,
        "vllm:e2e_request_latency_seconds_count": 2,
        "vllm:num_requests_running": 1,
        "vllm:num_requests_waiting": 2,
        "dflash2:memory_cache_bytes": 3,
        "dflash2:memory_active_bytes": 4,
        "dflash2:model_loaded": 1,
    }
    found = metrics(server)
    assert {name: found[name] for name in expected} == expected
    (day,) = status(server)["today"]["models"]
    totals = day["totals"]
    assert (day["name"], totals["requests"], totals["prompt_tokens"]) == ("scripted", 2, prompt)
    assert totals["acceptance_length"] == 4
    assert all("secret" not in server.http.get(path).text for path in ("/metrics", "/status"))
    assert not [each for each in REGISTRY.collect() if each.name.startswith("vllm")]


def test_an_open_reply_is_shown_and_counts_once_though_its_client_leaves(by_hand):
    def state():
        (request,) = wait_until(lambda: status(by_hand)["requests"], 10)
        return request["state"], request["read_tokens"], request["work"]["generated_tokens"]

    with raw_post(by_hand.url, CHAT, {"messages": HELLO, "stream": True}):
        job = by_hand.engine.next_job()
        assert state() == ("waiting", 0, 0)
        job.listener(Started(1))
        job.listener(Prefilled(11))
        assert state() == ("reading", 10, 0)
        assert metrics(by_hand)["vllm:prompt_tokens_total"] == 11
        by_hand.engine.play(job, "abcde", ends=False)
        assert state() == ("writing", len(job.prompt.tokens) - 1, 5)
        assert metrics(by_hand)["vllm:generation_tokens_total"] == 5
    wait_until(lambda: not status(by_hand)["requests"], 10)
    found = metrics(by_hand)
    assert (found["vllm:generation_tokens_total"], found[f"{ENDED} abort"]) == (5, 1)
    assert status(by_hand)["today"]["models"][0]["totals"]["generated_tokens"] == 5


def test_a_failed_reply_counts_as_an_error_with_no_first_token(by_hand):
    with by_hand.http.stream("POST", CHAT, json={"messages": HELLO, "stream": True}) as response:
        by_hand.engine.next_job().listener(Failed(RuntimeError()))
        response.read()
    wait_until(lambda: metrics(by_hand)[f"{ENDED} error"] == 1, 10)
    assert "vllm:time_to_first_token_seconds_count" not in metrics(by_hand)


def test_both_need_the_key_and_only_their_refusals_are_logged(server, caplog):
    caplog.set_level(logging.INFO, "dflash2_mlx.server")
    for path in ("/metrics", "/status"):
        assert server.http.get(path).is_success
        refused = server.http.get(path, headers={"x-api-key": "wrong"})
        assert refusal_of(refused) == (401, "invalid_api_key")
    wait_until(lambda: "/status 401" in caplog.text, 10)
    assert " 200 " not in caplog.text


def test_a_week_of_requests_leaves_only_todays_steps():
    now = start = datetime(2026, 3, 2, 9).timestamp()
    day = Day(lambda: now)
    assert day.today().since == start
    for now in range(int(start), int(datetime(2026, 3, 7, 2).timestamp()), 100):  # noqa: B007
        day.add("big", Work(requests=1))
    today = day.today()
    assert today.since == datetime(2026, 3, 7).timestamp()
    assert today.models[0].totals.requests == 2 * 3600 / 100
    assert len(today.models[0].series) == 2 * 3600 / STEP_SECONDS
    now = datetime(2026, 3, 8, 0, 1).timestamp()
    assert day.today().models == []


def test_rates_are_of_the_sums_and_the_saving_goes_by_the_long_prompts():
    quick = Work(cached_tokens=3000, cycles=10, cycle_tokens=90, cycle_seconds=1)
    slow = Work(cycles=10, cycle_tokens=10, cycle_seconds=4)
    assert quick.model_dump()["saved_seconds"] is None
    both = (quick + slow + Work(long_prompt_tokens=1000, long_prompt_seconds=5)).model_dump()
    names = ("tokens_per_second", "acceptance_length", "saved_seconds")
    assert [both[name] for name in names] == [20, 5, 15]
