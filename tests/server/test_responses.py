"""What the official client makes of `/v1/responses`."""

import json
import logging

import openai
import pytest
from pydantic import BaseModel

from dflash2_mlx.engine.job import Failed
from dflash2_mlx.server import limits

from .process import wait_until
from .scripted import MAX_CONTEXT, RESPONSES, refusal_of, scripted_server
from .steered import call
from .test_chat_replies import ARGUMENTS, CALL, PARAMETERS

READ = {"type": "function", "name": "read", "parameters": PARAMETERS}
FILES = {"type": "namespace", "name": "files", "description": "On disk.", "tools": [READ]}
LONG_REPLY = f"Hm é.\n</think>\n\nLook.\n\n{CALL}\n{call('read', path='b')}\nDone."
QUESTION = {"role": "user", "content": "Hello"}
IMAGE = {"type": "input_image", "image_url": "data:image/png;base64,AAAA"}


class City(BaseModel):
    name: str


def create(server, **fields):
    return server.client.responses.create(**{"model": "x", "input": "Hello"} | fields)


def prompt_for(server, **fields):
    create(server, **fields)
    return server.engine.jobs[-1].prompt.text


def gist(response):
    items = [item.model_dump(exclude={"id", "call_id"}) for item in response.output]
    return response.status, response.incomplete_details, response.usage, items


def added_up(events):
    """For each item, its deltas by their type."""
    sums = {}
    for event in events:
        if event.type.endswith(".delta"):
            key = event.output_index, event.type.split(".")[1]
            sums[key] = sums.get(key, "") + event.delta
    return sums


def texts_of(response):
    texts = {}
    for index, item in enumerate(response.output):
        if item.type == "function_call":
            texts[index, "function_call_arguments"] = item.arguments
        else:
            texts[index, item.content[0].type] = item.content[0].text
    return {key: text for key, text in texts.items() if text}


def test_streamed_and_whole_agree_wherever_the_reply_is_cut(scripted):
    scripted.engine.reply = LONG_REPLY
    length = create(scripted, tools=[READ]).usage.output_tokens
    for limit in range(1, length + 1):
        whole = create(scripted, tools=[READ], max_output_tokens=limit)
        events = list(create(scripted, tools=[READ], max_output_tokens=limit, stream=True))
        done = [event.item for event in events if event.type == "response.output_item.done"]
        assert [event.sequence_number for event in events] == list(range(len(events)))
        assert (gist(events[-1].response), done) == (gist(whole), events[-1].response.output)
        assert added_up(events) == texts_of(whole)
        assert events[-1].type == f"response.{'completed' if limit == length else 'incomplete'}"
    kinds = ["reasoning", "message", "function_call", "function_call", "message"]
    assert [item.type for item in whole.output] == kinds
    assert json.loads(whole.output[2].arguments) == ARGUMENTS
    assert whole.output[2].call_id != whole.output[3].call_id


def test_the_sequence_of_events(scripted):
    scripted.engine.reply = f"a</think>b{call('read')}"
    with scripted.client.responses.stream(model="x", input="Hello", tools=[READ]) as stream:
        kinds = [event.type.removeprefix("response.") for event in stream]
        final = stream.get_final_response()
    assert [kind for kind, last in zip(kinds, ["", *kinds], strict=False) if kind != last] == [
        *["created", "in_progress", "output_item.added", "content_part.added"],
        *["reasoning_text.delta", "reasoning_text.done"],
        *["content_part.done", "output_item.done", "output_item.added", "content_part.added"],
        *["output_text.delta", "output_text.done", "content_part.done", "output_item.done"],
        *["output_item.added", "function_call_arguments.delta", "function_call_arguments.done"],
        *["output_item.done", "completed"],
    ]
    usage = final.usage
    assert (final.output_text, usage.input_tokens_details.cached_tokens) == ("b", 1)
    assert usage.output_tokens_details.reasoning_tokens == 2
    assert usage.total_tokens == usage.input_tokens + usage.output_tokens


def test_a_cut_off_call_is_marked(scripted):
    scripted.engine.reply = f"</think>{CALL}"
    response = create(scripted, tools=[READ], max_output_tokens=40)
    assert (response.status, response.output[-1].status) == ("incomplete", "incomplete")
    assert response.incomplete_details.reason == "max_output_tokens"


def test_structured_output_alone_and_beside_tools(scripted):
    scripted.engine.reply = '</think>{"name": "Oslo"}'
    parse = scripted.client.responses.parse
    assert parse(model="x", input="a", text_format=City).output_parsed == City(name="Oslo")
    with scripted.client.responses.stream(model="x", input="a", text_format=City) as stream:
        assert stream.get_final_response().output_parsed == City(name="Oslo")
    assert all(job.settings.grammar for job in scripted.engine.jobs)


@pytest.mark.parametrize("written", ["files.read", "read"])
def test_a_function_in_a_namespace(scripted, written):
    scripted.engine.reply = "</think>" + CALL.replace("=read", f"={written}")
    (item,) = create(scripted, tools=[FILES]).output
    assert (item.namespace, item.name, json.loads(item.arguments)) == ("files", "read", ARGUMENTS)
    assert '"name": "files.read", "description": "On disk."' in scripted.engine.jobs[0].prompt.text


def test_a_bare_name_that_two_functions_share_stays_the_plain_ones(scripted):
    scripted.engine.reply = f"</think>{CALL}"
    assert create(scripted, tools=[FILES, READ]).output[0].namespace is None


def test_a_hosted_tool_is_left_out_and_logged(scripted, caplog):
    caplog.set_level(logging.INFO, "dflash2_mlx.server")
    assert prompt_for(scripted, tools=[READ, {"type": "web_search"}]) == prompt_for(
        scripted, tools=[READ]
    )
    assert wait_until(lambda: "left out web_search" in caplog.text, seconds=10)


def test_options_reach_the_job(scripted):
    options = {"temperature": 0.5, "max_output_tokens": 9, "reasoning": {"effort": "low"}}
    choice = {"tool_choice": {"type": "function", "name": "read"}, "tools": [FILES]}
    assert "effort is set to low" in prompt_for(scripted, **options, **choice)
    settings = scripted.engine.jobs[0].settings
    assert (settings.sampler.temp, settings.max_tokens, settings.block_size) == (0.5, 9, "auto")
    assert settings.grammar


def test_instructions_and_leading_developer_messages_are_one_system_turn(scripted):
    items = [{"role": "developer", "content": "Two"}, QUESTION]
    assert "One\n\nTwo<|im_end|>" in prompt_for(scripted, instructions="One", input=items)


def test_a_retry_that_ends_with_part_of_the_reply_gets_a_new_one(scripted):
    reasoning, message = (item.model_dump() for item in create(scripted).output)
    first = scripted.engine.jobs[0].prompt.text
    assert prompt_for(scripted, input=[QUESTION, reasoning]) == first
    retried = prompt_for(scripted, input=[QUESTION, reasoning, message])
    assert retried == f"{first}Hm.\n</think>\n\nHi<|im_end|>\n<|im_start|>assistant\n<think>\n"
    later = [QUESTION, reasoning, message, reasoning, message, QUESTION]
    assert prompt_for(scripted, input=later).startswith(retried)
    assert "Hm." not in prompt_for(scripted, input=later, reasoning={"context": "current_turn"})


def test_a_stored_response_is_fetched_continued_and_deleted(scripted):
    responses = scripted.client.responses
    first = list(create(scripted, instructions="Be brief.", stream=True))[-1].response
    assert responses.retrieve(first.id) == first
    second = create(scripted, input="More", previous_response_id=first.id)
    responses.delete(first.id)
    third = prompt_for(scripted, input="Last", previous_response_id=second.id)
    by_hand = [QUESTION, *first.output, QUESTION | {"content": "More"}]
    references = [{"type": "item_reference", "id": item.id} for item in second.output]
    assert third == prompt_for(
        scripted, input=[*by_hand, *references, QUESTION | {"content": "Last"}]
    )
    assert "Be brief." not in third
    for use in (responses.retrieve, responses.delete):
        with pytest.raises(openai.NotFoundError):
            use(first.id)


@pytest.mark.parametrize(("limit", "value"), [("STORED_RESPONSES", 2), ("STORED_BYTES", 9000)])
def test_a_response_that_is_gone_is_an_error(monkeypatch, limit, value):
    monkeypatch.setattr(limits, limit, value)
    with scripted_server() as server:
        unstored = create(server, store=False)
        kept, dropped = (create(server, input="a" * 2500) for _ in range(2))
        create(server, input="b", previous_response_id=kept.id)
        assert server.client.responses.retrieve(kept.id)
        for gone in (unstored, dropped):
            with pytest.raises(openai.BadRequestError) as raised:
                create(server, previous_response_id=gone.id)
            error = raised.value
            assert (error.code, error.param) == (
                "previous_response_not_found",
                "previous_response_id",
            )
        assert len(server.engine.jobs) == 4


def test_counting(scripted):
    fields = {"model": "x", "input": "Hello", "instructions": "Be brief.", "tools": [READ]}
    counted = scripted.client.responses.input_tokens.count(**fields)
    assert not scripted.engine.jobs
    assert counted.input_tokens == create(scripted, **fields).usage.input_tokens


def test_a_long_wait_sends_events_and_a_failure_ends_the_stream(scripted, monkeypatch):
    monkeypatch.setattr(limits, "KEEP_ALIVE_SECONDS", 0.01)
    scripted.engine.reply = None
    stream = create(scripted, stream=True)
    assert [next(stream).type for _ in range(5)][1:] == ["response.in_progress"] * 4
    scripted.engine.next_job().listener(Failed(RuntimeError()))
    *_, error, failed = stream
    assert (error.type, failed.response.error.code) == ("error", "server_error")


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"input": []}, "empty"),
        ({"input": 3}, "input"),
        ({"input": "a" * MAX_CONTEXT}, "maximum context length"),
        ({"input": [QUESTION | {"content": [IMAGE]}]}, "not images"),
        ({"input": [QUESTION, QUESTION | {"content": [{"type": "input_text"}]}]}, "input[1]"),
        ({"input": [QUESTION | {"role": "narrator"}]}, "input[0]"),
        ({"input": [{"type": "function_call", "name": "f"}]}, "results"),
        ({"tools": [{"type": "custom", "name": "f"}]}, "name another model"),
        ({"tools": [{"type": "function"}]}, "tools[0]"),
        ({"tools": [FILES | {"tools": [READ] * 300}] * 2}, "512"),
        ({"tools": [{"type": "web_search"}], "tool_choice": "required"}, "no tools"),
        ({"tool_choice": {"type": "web_search"}}, "tool_choice"),
        ({"text": {"format": {"type": "json_schema"}}}, "`schema`"),
        ({"background": True}, "background"),
        ({"conversation": "conv_1"}, "conversation"),
        ({"include": ["message.output_text.logprobs"]}, "log-probabilities"),
        ({"max_output_tokens": 0}, "max_output_tokens"),
    ],
)
def test_refusals(scripted, fields, named):
    response = scripted.http.post(RESPONSES, json={"input": "Hello", "stream": True} | fields)
    assert refusal_of(response)[0] == 400
    assert named in response.json()["error"]["message"]
    assert not scripted.engine.jobs
