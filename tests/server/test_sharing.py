"""Clients that wait, leave or dawdle, a full queue, and failures."""

import logging
from contextlib import ExitStack

import openai
import pytest

from dflash2_mlx import DFlashError
from dflash2_mlx.engine.job import Busy, Failed, Stopping
from dflash2_mlx.server import limits

from .process import wait_until
from .scripted import CHAT, HELLO, raw_post, refusal_of, scripted_server

WHOLE, STREAMED = {"messages": HELLO}, {"messages": HELLO, "stream": True}


@pytest.fixture
def log(caplog):
    caplog.set_level(logging.INFO, "dflash2_mlx.server")

    def line_with(text):
        return wait_until(lambda: [line for line in caplog.messages if text in line], 10)[0]

    return line_with


def test_every_silence_is_filled_with_keep_alives(scripted, monkeypatch):
    monkeypatch.setattr(limits, "KEEP_ALIVE_SECONDS", 0.01)
    scripted.engine.reply = None
    with scripted.http.stream("POST", CHAT, json=STREAMED, timeout=10) as response:
        lines = response.iter_lines()
        assert ": keep-alive" in lines  # reads until it comes
        scripted.engine.play(scripted.engine.next_job(), "a", ends=False)
        assert any("reasoning_content" in line for line in lines)
        assert ": keep-alive" in lines


@pytest.mark.parametrize("body", [WHOLE, STREAMED])
def test_a_client_that_leaves_cancels_its_jobs(scripted, log, body):
    scripted.engine.reply = None
    with raw_post(scripted.url, CHAT, body | {"n": 2}):
        jobs = [scripted.engine.next_job(), scripted.engine.next_job()]
        assert not any(job.cancelled for job in jobs)
    assert " 499 " in log("cached 0 | the client left")
    assert all(job.cancelled for job in jobs)


def test_a_stop_string_cancels_before_the_listener_returns(scripted):
    scripted.engine.reply = None
    with raw_post(scripted.url, CHAT, STREAMED | {"stop": "x"}):
        scripted.engine.play(job := scripted.engine.next_job(), "</think>ax", ends=False)
        assert job.cancelled


def test_a_client_that_does_not_read_holds_nobody_up_and_is_dropped(scripted, monkeypatch, log):
    monkeypatch.setattr(limits, "STALLED_READER_SECONDS", 0.5)
    scripted.engine.reply = None
    with raw_post(scripted.url, CHAT, STREAMED):
        job = scripted.engine.next_job()
        monkeypatch.setattr(
            "dflash2_mlx.server.dialects.choices.data_event", lambda *_: "a" * 2**20
        )
        while not job.cancelled:  # soon far more than the sockets hold
            scripted.engine.play(job, "abcde", ends=False)
            assert scripted.http.get("/health").is_success
        assert log("the client left")


def test_a_full_queue(scripted):
    scripted.engine.refusal = Busy()
    response = scripted.http.post(CHAT, json=STREAMED)
    assert refusal_of(response) == (429, "queue_full")
    assert int(response.headers["retry-after"]) > 0


def test_requests_that_are_still_arriving_are_bounded_too():
    with scripted_server(max_jobs=2) as server:
        with ExitStack() as stack:
            for _ in range(2):
                stack.enter_context(raw_post(server.url, CHAT, {}, length=100))
            server.http.get("/health")  # by now both have been read
            assert refusal_of(server.http.post(CHAT, json=WHOLE)) == (429, "queue_full")
        wait_until(lambda: server.http.post(CHAT, json=WHOLE).is_success, 10)


@pytest.mark.parametrize(
    ("error", "status"),
    [(RuntimeError("secret"), 500), (DFlashError("No."), 400), (Stopping(), 503)],
)
def test_a_failure_ends_a_whole_reply_and_its_other_choices(scripted, error, status):
    scripted.engine.reply = None
    with raw_post(scripted.url, CHAT, WHOLE | {"n": 2}) as connection:
        scripted.engine.next_job().listener(Failed(error))
        assert connection.recv(12) == b"HTTP/1.1 %d" % status
    assert scripted.engine.next_job().cancelled


def test_a_failure_reaches_a_streams_client_after_the_text_so_far(scripted):
    scripted.engine.reply, seen = None, []
    stream = scripted.client.chat.completions.create(model="x", **STREAMED)
    scripted.engine.play(job := scripted.engine.next_job(), "</think>a", ends=False)
    job.listener(Failed(RuntimeError("secret")))
    with pytest.raises(openai.APIError, match="RuntimeError") as caught:
        seen.extend(chunk.choices[0].delta.content for chunk in stream)
    assert seen == ["", "a"]
    assert "secret" not in str(caught.value)


def test_a_fault_outside_the_engine_is_in_the_envelope_and_the_log(scripted, log):
    scripted.engine.refusal = KeyError("lost")
    assert refusal_of(scripted.http.post(CHAT, json=WHOLE)) == (500, "internal_error")
    assert "\n    KeyError: 'lost'" in log("failed with KeyError")


def test_a_dead_engine_is_not_healthy_and_leaves_nobody_waiting(scripted, monkeypatch):
    monkeypatch.setattr(limits, "KEEP_ALIVE_SECONDS", 0.01)
    scripted.engine.reply = None
    with raw_post(scripted.url, CHAT, WHOLE) as connection:
        scripted.engine.next_job()
        scripted.engine.is_running = False
        assert connection.recv(12) == b"HTTP/1.1 503"
    assert refusal_of(scripted.http.get("/health")) == (503, "not_running")


def test_a_reply_is_logged_with_its_figures(scripted, log):
    scripted.engine.reply = "abc</think>defg"
    scripted.http.post(CHAT, json=WHOLE)
    line = log("9 tokens at")
    assert line.startswith(f"POST {CHAT} 200 in ")
    assert line.endswith("acceptance length 4.00 | stop")


def test_a_users_text_cannot_forge_a_line(scripted, log):
    scripted.http.get("/a%0Aforged%1B[2J%E2%80%A8")
    assert log("forged").isprintable()
