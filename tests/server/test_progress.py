"""How far a long prompt has been read, in the stream and the log."""

import json
import logging
import re
from itertools import pairwise

import pytest

from dflash2_mlx.decoding.settings import Settings
from dflash2_mlx.engine.job import Prefilled, Started
from dflash2_mlx.server import limits
from dflash2_mlx.server.served import Defaults

from .scripted import CHAT, COMPLETIONS, HELLO, MESSAGES, RESPONSES
from .steered import steered_server

LONG = [{"role": "user", "content": "word " * 300}]
BODIES = {
    CHAT: {"messages": LONG},
    COMPLETIONS: {"prompt": LONG[0]["content"]},
    RESPONSES: {"input": LONG},
    MESSAGES: {"model": "any", "max_tokens": 99, "messages": LONG},
}


@pytest.fixture(scope="module")
def steered():
    defaults = Defaults(Settings(1, prefill_step_size=400))
    with steered_server(lambda prompt: "Hm.</think>Hi", defaults=defaults) as server:
        yield server


def progress_of(response):
    found = re.findall(r"^: keepalive (\d+)/(\d+)\n\n", response.text, re.MULTILINE)
    return [(int(done), int(total)) for done, total in found]


def test_each_chunk_is_reported_and_cached_tokens_are_left_out(steered):
    history = []
    for _ in range(2):
        history += LONG
        response = steered.http.post(CHAT, json={"messages": history, "stream": True})
        history.append({"role": "assistant", "content": "Hi", "reasoning_content": "Hm."})
        turn = steered.turns[-1]
        done, totals = zip(*progress_of(response), strict=True)
        assert set(totals) == {turn.length - turn.cached}
        assert (done[0], done[-1]) == (0, totals[0])
        assert all(0 < later - earlier <= 401 for earlier, later in pairwise(done))
    assert turn.cached > 1500


def test_a_short_prompt_reports_nothing(steered):
    assert not progress_of(steered.http.post(CHAT, json={"messages": HELLO, "stream": True}))


def test_lines_of_json_have_no_comments(steered):
    body = {"model": "any", "messages": [{"role": "user", "content": "c" * 600}]}
    lines = steered.http.post("/api/chat", json=body).text.splitlines()
    assert [json.loads(line) for line in lines][-1]["done"]


def test_the_sdks_pass_over_the_comments(steered):
    def fresh(word):
        return [{"role": "user", "content": word * 600}]

    with steered.anthropic.messages.stream(model="m", max_tokens=99, messages=fresh("a")) as stream:
        assert stream.get_final_text().endswith("Hi")
    with steered.client.responses.stream(model="m", input=fresh("b")) as stream:
        assert stream.get_final_response().output_text == "Hi"


@pytest.mark.parametrize(
    ("path", "sign"),
    [
        (CHAT, ": keep-alive"),
        (COMPLETIONS, ": keep-alive"),
        (RESPONSES, "event: response.in_progress"),
        (MESSAGES, "event: content_block_delta"),
    ],
)
def test_steady_progress_does_not_replace_the_signs_of_life(scripted, monkeypatch, path, sign):
    monkeypatch.setattr(limits, "KEEP_ALIVE_SECONDS", 0.03)
    scripted.engine.reply = None
    with scripted.http.stream("POST", path, json=BODIES[path] | {"stream": True}) as response:
        lines, job = response.iter_lines(), scripted.engine.next_job()
        job.listener(Started(0))
        assert any(line.startswith(": keepalive 0/") for line in lines)
        for done in range(1, 1500):
            job.listener(Prefilled(done))
            if (line := next(filter(None, lines))) == sign:
                break
        assert line == sign


@pytest.mark.parametrize(("seconds", "is_logged"), [(0, True), (1000, False)])
def test_only_a_slow_prompt_is_logged(steered, monkeypatch, caplog, seconds, is_logged):
    monkeypatch.setattr(limits, "LOGGED_PROGRESS_SECONDS", seconds)
    caplog.set_level(logging.INFO, "dflash2_mlx.server")
    steered.http.post(
        CHAT, json={"messages": [{"role": "user", "content": str(seconds)[0] * 1200}]}
    )
    assert ("Reading a prompt: " in caplog.text) == is_logged
