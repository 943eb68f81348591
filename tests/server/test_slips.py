"""A call that the model leaves unfinished, on each API: nothing runs, and the agent goes on."""

import json

import jsonschema_rs
import pytest

from tests.chat.reading.replies import leniently

from .scripted import HELLO

# All are optional, so a client could run the call even with none of them.
SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}, "n": {"type": "integer"}}}
START = "</think><tool_call>\n<function=clean>\n"
SLIPS = {
    "in a value": (START + "<parameter=n>\n7\n</parameter>\n<parameter=path>\n/tm", "\n7\n"),
    "after a value": (START + "<parameter=path>\n/tmp\n</parameter>", "\n/tmp\n"),
    "after the name": (START, "<function=clean>"),
    "in JSON": ('</think><tool_call>\n{"name": "clean", "arguments": {"n": 7, oops', "clean"),
}
ERROR = "The arguments are invalid."


def chat(server, history, stream):
    tools = [{"type": "function", "function": {"name": "clean", "parameters": SCHEMA}}]
    options = {"model": "x", "messages": history, "tools": tools}
    if stream:
        with server.client.chat.completions.stream(**options) as events:
            (choice,) = events.until_done().current_completion_snapshot.choices
    else:
        (choice,) = server.client.chat.completions.create(**options).choices
    (call,) = choice.message.tool_calls
    result = {"role": "tool", "tool_call_id": call.id, "content": ERROR}
    assert choice.finish_reason == "tool_calls"
    return parsed(call.function.arguments), [choice.message.to_dict(), result]


def responses(server, history, stream):
    tools = [{"type": "function", "name": "clean", "parameters": SCHEMA}]
    reply = server.client.responses.create(model="x", input=history, tools=tools, stream=stream)
    response = list(reply)[-1].response if stream else reply
    (call,) = response.output
    assert response.status == call.status == "completed"
    result = {"type": "function_call_output", "call_id": call.call_id, "output": ERROR}
    return parsed(call.arguments), [call, result]


def messages(server, history, stream):
    options = {"model": "x", "messages": history, "max_tokens": 999}
    options |= {"tools": [{"name": "clean", "input_schema": SCHEMA}]}
    options |= {"thinking": {"type": "adaptive"}}
    if stream:
        with server.anthropic.messages.stream(**options) as events:
            message = events.get_final_message()
    else:
        message = server.anthropic.messages.create(**options)
    (call,) = message.content
    assert message.stop_reason == "tool_use"
    result = {"type": "tool_result", "tool_use_id": call.id, "content": ERROR, "is_error": True}
    said = {"role": "assistant", "content": [call]}
    return call.input, [said, {"role": "user", "content": [result]}]


def parsed(arguments):
    with pytest.raises(json.JSONDecodeError):
        json.loads(arguments)
    return leniently(arguments)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("turn", [chat, responses, messages])
def test_the_end_token_inside_a_call(scripted, turn, stream):
    for reply, shown in SLIPS.values():
        scripted.engine.reply = reply
        arguments, later = turn(scripted, HELLO, stream)
        assert not jsonschema_rs.is_valid(SCHEMA, arguments)
        assert "/tm" not in str(arguments["path"]) and arguments["n"] != 7
        turn(scripted, [*HELLO, *later], stream)
        history = scripted.engine.jobs[-1].prompt.text.partition("Hello")[2]
        assert shown in history and ERROR in history and "INVALID" not in history
