"""Replies at the edges of their length, streamed reasoning, and what `/v1/models` tells."""

import json
from types import SimpleNamespace

import pytest

from dflash2_mlx.engine.job import Decoded
from dflash2_mlx.server.dialects.messages.replies import MessageReplies
from dflash2_mlx.server.reply import Choice, Totals, counts, timings
from tests.chat.reading.replies import REASONED, reader_of

from .scripted import MAX_CONTEXT, RESPONSES, events_of, scripted_server


def reply_without_tokens(family, max_context):
    job = SimpleNamespace(prompt=SimpleNamespace(tokens=[1, 2, 3]))
    choice = Choice(0, job, reader_of(family), marks_drafts=False)
    pieces = choice.read(Decoded([], 0, "length"))
    totals = Totals(counts([choice.tally], 1), timings([choice.tally], 0))
    return json.loads(MessageReplies("x", "text", max_context).whole(pieces, totals))


@pytest.mark.parametrize("family", REASONED)
def test_a_reply_of_no_tokens_has_no_content(family):
    reply = reply_without_tokens(family, max_context=9)
    assert (reply["content"], reply["stop_reason"]) == ([], "max_tokens")
    assert reply["usage"]["output_tokens"] == reply["timings"]["tokens_per_second"] == 0


def test_a_full_context_has_its_own_stop_reason():
    reply = reply_without_tokens("qwen", max_context=3)
    assert reply["stop_reason"] == "model_context_window_exceeded"


@pytest.mark.parametrize(
    ("reasoning", "kind"), [({"summary": "auto"}, "summary_text"), (None, "text")]
)
def test_reasoning_is_streamed_once(scripted, reasoning, kind):
    scripted.engine.reply = "Two and two.\n</think>\n\nFour."
    body = {"input": "2+2", "stream": True, "reasoning": reasoning}
    events = events_of(scripted.http.post(RESPONSES, json=body))
    deltas = [each for each in events if "reasoning" in each["type"] and "delta" in each]
    assert {each["type"] for each in deltas} == {f"response.reasoning_{kind}.delta"}
    assert "".join(each["delta"] for each in deltas) == "Two and two."


def test_anthropics_client_reads_the_models(scripted):
    (model,) = scripted.anthropic.models.list()
    assert model == scripted.anthropic.models.retrieve("any")
    assert (model.display_name, model.max_input_tokens) == ("scripted", MAX_CONTEXT)
    assert model.calls_tools is True


def test_the_models_say_that_tools_do_not_work():
    with scripted_server("plain") as server:
        assert server.client.models.retrieve("any").calls_tools is False
