"""What the official client makes of `/v1/messages`."""

from itertools import islice

import anthropic
import pytest

from dflash2_mlx.engine.job import Busy, Failed
from dflash2_mlx.server import limits
from dflash2_mlx.server.http.guards import Access

from .scripted import HELLO, MAX_CONTEXT, MESSAGES, scripted_server
from .test_chat_replies import ARGUMENTS, CALL, PARAMETERS
from .test_responses import LONG_REPLY, City

READ = {"name": "read", "input_schema": PARAMETERS}
SEARCH = {"name": "search", "input_schema": {"type": "object"}}
WEB = {"type": "web_search_20250305", "name": "web_search"}
THINKING = {"thinking": {"type": "adaptive"}}
LEAST = {"model": "x", "max_tokens": 1000, "messages": HELLO}
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}


def gist(message):
    fields = {"type", "text", "thinking", "signature", "name", "input"}
    blocks = [block.model_dump(include=fields) for block in message.content]
    return message.stop_reason, message.stop_sequence, message.usage.model_dump(), blocks


def reply_to(server, text, **fields):
    """The whole reply, once the streamed one is known to add up to the same."""
    server.engine.reply = text
    whole = server.anthropic.messages.create(**LEAST | fields)
    with server.anthropic.messages.stream(**LEAST | fields) as stream:
        streamed = stream.get_final_message()
    assert gist(streamed) == gist(whole)
    assert streamed.id != whole.id
    return whole


def prompt_for(server, **fields):
    response = server.http.post(MESSAGES, json=LEAST | fields)
    assert response.status_code == 200, response.text
    return server.engine.jobs[-1].prompt.text


def round_of(name, result, **fields):
    use = {"type": "tool_use", "id": "a", "name": name, "input": {}}
    answer = {"type": "tool_result", "tool_use_id": "a", "content": result} | fields
    return [*HELLO, {"role": "assistant", "content": [use]}, {"role": "user", "content": [answer]}]


def test_streamed_and_whole_agree_wherever_the_reply_is_cut(scripted):
    whole = reply_to(scripted, LONG_REPLY, tools=[READ], **THINKING)
    kinds = ["thinking", "text", "tool_use", "tool_use", "text"]
    assert ([block.type for block in whole.content], whole.stop_reason) == (kinds, "tool_use")
    assert (whole.content[0].thinking, whole.content[2].input) == ("Hm é.", ARGUMENTS)
    for limit in range(1, whole.usage.output_tokens):
        cut = reply_to(scripted, LONG_REPLY, tools=[READ], max_tokens=limit, **THINKING)
        assert (cut.stop_reason, cut.usage.output_tokens) == ("max_tokens", limit)


def test_usage_parts_the_prompt_into_cached_and_read(scripted):
    usage = reply_to(scripted, "Hi").usage
    length = len(scripted.engine.jobs[0].prompt.tokens)
    assert (usage.cache_read_input_tokens, usage.input_tokens) == (1, length - 1)
    assert (
        scripted.anthropic.messages.count_tokens(model="x", messages=HELLO).input_tokens == length
    )


def test_the_stop_sequence_that_matched(scripted):
    reply = reply_to(scripted, "one, two; three", stop_sequences=[";", ", t"])
    assert (reply.stop_reason, reply.stop_sequence) == ("stop_sequence", ", t")
    assert reply.content[0].text == "one"
    assert reply_to(scripted, "one", stop_sequences=[";"]).stop_reason == "end_turn"


def test_thinking_is_off_unless_asked_for_and_takes_the_effort(scripted):
    high, low = ({"output_config": {"effort": effort}} for effort in ("high", "low"))
    assert prompt_for(scripted, **high).endswith("<think>\n\n</think>\n\n")
    assert "set to xhigh" in prompt_for(scripted, **high, **THINKING)
    later = [*HELLO, {"role": "system", "content": "Today is Monday."} | low]
    prompt = prompt_for(scripted, messages=later, **high, **THINKING)
    assert "set to low" in prompt
    assert prompt.index("Hello") < prompt.index("Monday")


def test_a_prefilled_answer_is_continued(scripted):
    begun = [*HELLO, {"role": "assistant", "content": "It is"}]
    assert reply_to(scripted, " so.", messages=begun).content[0].text == " so."
    assert scripted.engine.jobs[0].prompt.text.endswith("It is")


def test_structured_output(scripted):
    scripted.engine.reply = '{"name": "Oslo"}'
    reply = scripted.anthropic.messages.parse(**LEAST, output_format=City)
    assert reply.parsed_output == City(name="Oslo")
    assert scripted.engine.jobs[0].settings.grammar


@pytest.mark.parametrize(
    ("choice", "calls", "has_grammar"),
    [
        ({"type": "auto"}, 2, False),
        ({"type": "auto", "disable_parallel_tool_use": True}, 1, False),
        ({"type": "any"}, 2, True),
        ({"type": "tool", "name": "read"}, 1, True),
        ({"type": "none"}, 0, False),
    ],
)
def test_tool_choice(scripted, choice, calls, has_grammar):
    reply = reply_to(scripted, f"{CALL}\n{CALL}", tools=[READ], tool_choice=choice)
    assert sum(block.type == "tool_use" for block in reply.content) == calls
    assert bool(scripted.engine.jobs[0].settings.grammar) == has_grammar


def test_a_deferred_tool_is_defined_where_it_was_found(scripted):
    before = prompt_for(scripted, tools=[SEARCH])
    tools = [READ | {"defer_loading": True}, SEARCH]
    assert prompt_for(scripted, tools=tools) == before
    found = round_of("search", [{"type": "tool_reference", "tool_name": "read"}])
    assert reply_to(scripted, CALL, tools=tools, messages=found).content[0].input == ARGUMENTS
    after = scripted.engine.jobs[-1].prompt.text
    assert '"name": "read"' in after.removeprefix(before)
    assert after.startswith(before)


def test_what_varies_between_requests_does_not_reach_the_prompt(scripted):
    def block(text):
        return {"type": "text", "text": text, "cache_control": {"type": "ephemeral"}}

    system = [block("x-anthropic-billing-header: cc_version=2.1.358.fd1;"), block("Be brief.")]
    marked = round_of("read", [block("Text")])
    marked[0] = {"role": "user", "content": [block("Hello")]}
    plain = prompt_for(scripted, system="Be brief.", messages=round_of("read", "Text"))
    assert prompt_for(scripted, system=system, messages=marked, tools=[]) == plain


def test_results_that_are_errors_images_or_documents(scripted):
    assert "Error:\nGone" in prompt_for(scripted, messages=round_of("f", "Gone", is_error=True))
    note = {"type": "document", "title": "Note", "source": {"type": "text", "data": "Words"}}
    pdf = {"type": "document", "source": {"type": "base64", "data": "AAAA"}}
    prompt = prompt_for(scripted, messages=round_of("f", [IMAGE, note, pdf]))
    left_out = "[Image left out: it cannot be given to this model.]"
    assert f"{left_out}\nTitle: Note\nWords\n[File left" in prompt


@pytest.mark.parametrize(("fields", "delta"), [(THINKING, "thinking_delta"), ({}, "text_delta")])
def test_a_long_wait_sends_empty_deltas_in_the_replys_first_block(
    scripted, monkeypatch, fields, delta
):
    expected = reply_to(scripted, "Hm.</think>Hi" if fields else "Hi", **fields)
    monkeypatch.setattr(limits, "KEEP_ALIVE_SECONDS", 0.01)
    text, scripted.engine.reply, scripted.engine.jobs = scripted.engine.reply, None, []
    with scripted.anthropic.messages.stream(**LEAST | fields) as stream:
        deltas = (event for event in stream if event.type == "content_block_delta")
        assert [event.delta.type for event in islice(deltas, 3)] == [delta] * 3
        scripted.engine.play(scripted.engine.next_job(), text)
        assert gist(stream.get_final_message()) == gist(expected)


def test_a_failure_in_a_stream(scripted):
    scripted.engine.reply = None
    stream = scripted.anthropic.messages.create(**LEAST, stream=True)
    scripted.engine.next_job().listener(Failed(RuntimeError()))
    with pytest.raises(anthropic.APIStatusError, match="api_error"):
        list(stream)


def test_a_full_queue(scripted):
    scripted.engine.refusal = Busy()
    with pytest.raises(anthropic.RateLimitError) as raised:
        scripted.anthropic.messages.create(**LEAST)
    assert raised.value.body["error"]["type"] == "rate_limit_error"


def test_either_header_carries_the_key_and_the_guards_speak_this_api():
    with scripted_server(access=Access(api_key="secret")) as server:

        def outcome(**headers):
            response = server.http.post(MESSAGES, json=LEAST, headers=headers)
            return response.status_code, response.json().get("error", {}).get("type")

        assert outcome(**{"x-api-key": "secret"}) == (200, None)
        assert outcome(authorization="Bearer secret", **{"x-api-key": "other"}) == (200, None)
        assert outcome() == outcome(**{"x-api-key": "other"}) == (401, "authentication_error")
        assert outcome(origin="http://page.test") == (403, "permission_error")


def test_the_tool_runner_falls_back_to_whole_histories(scripted):
    @anthropic.beta_tool
    def read(path: str, n: int) -> str:
        """Reads a file."""
        scripted.engine.reply = "Done."
        return f"{n} lines of {path}"

    scripted.engine.reply = CALL
    runner = scripted.anthropic.beta.messages.tool_runner(**LEAST, tools=[read])
    assert runner.until_done().content[0].text == "Done."
    assert "7 lines of 007" in scripted.engine.jobs[-1].prompt.text


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "tool", "content": "a"}]}, "messages[0].role"),
        ({"messages": [{"role": "user", "content": [{"type": "odd"}]}]}, "messages[0].content[0]"),
        ({"messages": [{"role": "user", "content": [IMAGE]}]}, "not images"),
        ({"system": "a" * MAX_CONTEXT}, f"tokens > {MAX_CONTEXT - 1} maximum"),
        ({"thread": {"type": "create"}}, "thread"),
        ({"tools": [WEB]}, "runs no tools"),
        ({"tools": [{"type": "bash_20250124", "name": "bash"}]}, "input_schema"),
        ({"tools": [READ | {"defer_loading": True}]}, "deferred"),
        ({"tools": [READ, WEB], "tool_choice": {"type": "tool", "name": "web_search"}}, "not in"),
        ({"context_management": {"edits": [{"type": "clear_tool_uses"}]}}, "context_management"),
        ({"stop_sequences": ["a"] * 17}, "stop_sequences"),
        ({"max_tokens": -1}, "max_tokens"),
    ],
)
def test_refusals(scripted, fields, named):
    with pytest.raises(anthropic.BadRequestError) as raised:
        scripted.anthropic.messages.create(**LEAST, stream=True, extra_body=fields)
    body = raised.value.body
    assert (body["type"], body["error"]["type"]) == ("error", "invalid_request_error")
    assert named in body["error"]["message"]
    assert not scripted.engine.jobs
