"""What the official client makes of scripted chat replies, whole and streamed."""

import asyncio
import json
import threading
from types import SimpleNamespace
from unittest.mock import AsyncMock

import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState

from dflash2_mlx.server.http.responding import Responding

from .scripted import CHAT, HELLO, events_of, scripted_server

PARAMETERS = {
    "type": "object",
    "properties": {"path": {"type": "string"}, "n": {"type": "integer"}},
}
TOOLS = [{"type": "function", "function": {"name": "read", "parameters": PARAMETERS}}]
CALL = (
    "<tool_call>\n<function=read>\n<parameter=path>\n007\n</parameter>\n"
    "<parameter=n>\n7\n</parameter>\n</function>\n</tool_call>"
)
ARGUMENTS = {"path": "007", "n": 7}


def streamed(server, **fields):
    options = {"stream": True, "stream_options": {"include_usage": True}}
    return list(
        server.client.chat.completions.create(model="x", messages=HELLO, **options | fields)
    )


def reply_to(server, text, **fields):
    """The whole reply, once the streamed one is known to add up to the same."""
    server.engine.reply = text
    whole = server.client.chat.completions.create(model="x", messages=HELLO, **fields)
    state = ChatCompletionStreamState()
    for chunk in streamed(server, **fields):
        state.handle_chunk(chunk)
    assert _gist(state.current_completion_snapshot) == _gist(whole)
    return whole


def _gist(reply):
    return reply.usage, [
        (
            choice.finish_reason,
            choice.message.content or "",
            getattr(choice.message, "reasoning_content", None),
            [(c.function.name, c.function.arguments) for c in choice.message.tool_calls or ()],
            choice.logprobs and choice.logprobs.content,
        )
        for choice in reply.choices
    ]


def test_reasoning_is_apart_and_the_answers_end_is_kept(scripted):
    (choice,) = reply_to(scripted, "Think.\n</think>\n\né😀\u2028 done \n").choices
    assert choice.message.reasoning_content == "Think."
    assert (choice.message.content, choice.finish_reason) == ("é😀\u2028 done \n", "stop")


def test_a_reader_that_splits_at_any_line_break_gets_whole_events(scripted):
    scripted.engine.reply = "</think>a\u2028b\x85c"
    events = events_of(scripted.http.post(CHAT, json={"messages": HELLO, "stream": True}))
    assert "".join(e["choices"][0]["delta"].get("content", "") for e in events) == "a\u2028b\x85c"


def test_an_end_token_inside_the_reasoning_is_a_normal_finish(scripted):
    (choice,) = reply_to(scripted, "Only thought").choices
    assert (choice.message.reasoning_content, choice.message.content) == ("Only thought", "")
    assert choice.finish_reason == "stop"


def test_usage_counts_the_prompt_once_and_every_choice(scripted):
    reply = reply_to(scripted, "abc</think>defg", n=2)  # nine tokens with the end: 1 + 4 + 4
    usage, details = reply.usage, reply.usage.completion_tokens_details
    assert [choice.index for choice in reply.choices] == [0, 1]
    assert usage.prompt_tokens == len(scripted.engine.jobs[0].prompt.tokens)
    assert (usage.completion_tokens, usage.total_tokens) == (18, 18 + usage.prompt_tokens)
    assert usage.prompt_tokens_details.cached_tokens == 1
    assert (details.accepted_prediction_tokens, details.rejected_prediction_tokens) == (12, 8)
    assert 6 <= details.reasoning_tokens <= 8
    assert reply.timings["acceptance_length"] == 4


def test_a_stop_string_ends_the_job_and_never_shows(scripted):
    text = "END</think>one END two" + " more" * 20
    reply = reply_to(scripted, text, stop=["END", ""], logprobs=True)
    (choice,) = reply.choices
    assert (choice.message.reasoning_content, choice.message.content) == ("END", "one ")
    assert "".join(entry.token for entry in choice.logprobs.content) == "END</think>one "
    assert (choice.finish_reason, reply.usage.completion_tokens) == ("stop", 11)


def test_parallel_calls(scripted):
    (choice,) = reply_to(scripted, f"Hm.\n</think>\n\n{CALL}\n{CALL}", tools=TOOLS).choices
    calls = choice.message.tool_calls
    assert [json.loads(call.function.arguments) for call in calls] == [ARGUMENTS] * 2
    assert len({call.id for call in calls}) == 2
    assert (choice.message.content, choice.finish_reason) == (None, "tool_calls")


def test_one_call_if_parallel_ones_are_not_wanted(scripted):
    reply = reply_to(scripted, f"</think>{CALL}\n{CALL}", tools=TOOLS, parallel_tool_calls=False)
    assert len(reply.choices[0].message.tool_calls) == 1
    assert reply.choices[0].finish_reason == "tool_calls"


def test_a_call_that_is_cut_off_stays_a_call(scripted):
    (choice,) = reply_to(scripted, f"</think>{CALL}", tools=TOOLS, max_tokens=38).choices
    assert (choice.message.tool_calls[0].function.name, choice.finish_reason) == ("read", "length")


def test_arguments_are_streamed_before_the_call_ends(scripted):
    scripted.engine.reply, arguments = None, ""
    create = scripted.client.chat.completions.create
    with create(model="x", messages=HELLO, tools=TOOLS, stream=True) as stream:
        begun = "</think><tool_call>\n<function=read>\n<parameter=path>\na/long/path"
        scripted.engine.play(scripted.engine.next_job(), begun, ends=False)
        while "a/long" not in arguments:
            for call in next(stream).choices[0].delta.tool_calls or ():
                arguments += call.function.arguments
    assert arguments.startswith('{"path"')


@pytest.mark.parametrize(("top", "alternatives"), [(None, []), (2, [-0.5, -9999])])
def test_logprobs_have_the_bytes_of_partial_characters(scripted, top, alternatives):
    reply = reply_to(scripted, "</think>é", logprobs=True, top_logprobs=top)
    entries = reply.choices[0].logprobs.content
    assert [entry.token for entry in entries] == ["</think>", "\\xc3", "\\xa9"]
    assert bytes(byte for entry in entries for byte in entry.bytes).decode() == "</think>é"
    assert [other.logprob for other in entries[1].top_logprobs] == alternatives


def test_chunks_are_split_where_drafts_begin_and_end(scripted):
    scripted.engine.reply = "</think>abcDefgH"
    chunks = streamed(scripted, stream_options={"include_drafts": True})
    runs = [(chunk.choices[0].delta.content, chunk.drafting["from_draft"]) for chunk in chunks]
    assert runs[1:-1] == [("abc", True), ("D", False), ("efg", True), ("H", False)]
    assert chunks[-2].drafting["acceptance_length"] == 4


def test_a_plain_stream_has_a_chunk_a_cycle_and_no_usage(scripted):
    scripted.engine.reply = "</think>abcDefgH"
    chunks = streamed(scripted, stream_options={})
    assert [chunk.choices[0].delta.content for chunk in chunks] == ["", "abcD", "efgH", None]
    assert not any(chunk.usage or chunk.model_extra for chunk in chunks)


def test_another_family_gives_the_same_wire_format():
    text = (
        "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>commentary "
        f"to=functions.read <|constrain|>json<|message|>{json.dumps(ARGUMENTS)}"
    )
    tools = [{"type": "function", "function": TOOLS[0]["function"] | {"description": "Reads."}}]
    with scripted_server("gpt-oss") as server:
        message = reply_to(server, text, tools=tools).choices[0].message
    assert message.reasoning_content == "Hm."
    assert json.loads(message.tool_calls[0].function.arguments) == ARGUMENTS


def test_the_end_token_inside_a_value_is_not_reported_as_the_limit(scripted):
    choice = reply_to(scripted, "</think>" + CALL.partition("7")[0], tools=TOOLS).choices[0]
    assert choice.message.tool_calls[0].function.arguments.startswith('{"path": "00", "path": {}')
    assert choice.finish_reason == "tool_calls"


@pytest.mark.parametrize("scored", [0, 500], ids=["many pieces", "many log-probabilities"])
def test_a_backlog_does_not_hold_the_event_loop(scored):
    """Counts the most work that the loop does between two turns of another task."""
    backlog, work = [SimpleNamespace(scored=[None] * scored)] * 500, [0]
    exchange = SimpleNamespace(is_finished=False, totals=lambda: None)

    async def next_pieces(tell):
        exchange.is_finished = True
        return backlog

    def events(piece):
        if threading.current_thread() is threading.main_thread():
            work[-1] += 1 + len(piece.scored)
        return "."

    async def stream_beside_another_task():
        replies = SimpleNamespace(events=events, opening=str, closing=str, stream_type="")
        stream = asyncio.create_task(
            Responding(exchange, replies, True, None)._stream(send := AsyncMock())
        )
        while not stream.done():
            await asyncio.sleep(0)
            work.append(0)
        return b"".join(call.args[0].get("body", b"") for call in send.call_args_list)

    exchange.next_pieces = next_pieces
    assert asyncio.run(stream_beside_another_task()).count(b".") == len(backlog)
    assert max(work) <= 100
