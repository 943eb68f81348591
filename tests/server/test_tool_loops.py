"""On every route, each turn of a tool loop extends the last prompt and reply."""

from itertools import pairwise

import pytest

from .steered import call, steered_server
from .test_chat_replies import PARAMETERS, TOOLS

pytestmark = pytest.mark.usefixtures("probed_once")

CALLS = f"{call('read', path='a', n=1)}\n{call('read', path='b', n=2)}"
READ = {"type": "function", "name": "read", "parameters": PARAMETERS}
FILES = {"type": "namespace", "name": "files", "description": "", "tools": [READ]}
SCHEMA = {"type": "json_schema", "name": "any", "schema": {"type": "object"}}


def script(prompt):
    if "</tool_response><|im_end|>" in prompt[-70:]:
        return "Read.\n</think>\n\n{}"
    calls = CALLS.replace("=read", "=files.read") if "files.read" in prompt else CALLS
    return f"Hm.\n</think>\n\n{'' if 'As JSON' in prompt else 'Looking.' + 2 * chr(10)}{calls}"


def chat(server, history):
    create = server.client.chat.completions.create
    message = create(model="x", messages=history, tools=TOOLS).choices[0].message
    return [message], [
        {"role": "tool", "tool_call_id": each.id, "content": f"Got {each.function.arguments}"}
        for each in message.tool_calls or ()
    ]


def responses(server, history, **fields):
    output = server.client.responses.create(
        model="x", input=history, tools=[FILES], **fields
    ).output
    return output, [
        {"type": "function_call_output", "call_id": each.call_id, "output": f"Got {each.arguments}"}
        for each in output
        if each.type == "function_call"
    ]


def responses_under_a_schema(server, history):
    return responses(server, history, instructions="As JSON", text={"format": SCHEMA})


def messages(server, history):
    options = {"tools": [{"name": "read", "input_schema": PARAMETERS}], "max_tokens": 999}
    with server.anthropic.messages.stream(
        model="x", messages=history, thinking={"type": "adaptive"}, **options
    ) as stream:
        content = stream.get_final_message().content
    results = [
        {"type": "tool_result", "tool_use_id": each.id, "content": f"Got {each.input}"}
        for each in content
        if each.type == "tool_use"
    ]
    said = {"role": "assistant", "content": content}
    return [said], [{"role": "user", "content": [result]} for result in results]


@pytest.mark.parametrize("turn", [chat, responses, responses_under_a_schema, messages])
def test_a_later_turn_reads_only_what_is_new(turn):
    with steered_server(script) as server:
        history = [{"role": "user", "content": "Compare a and b."}]
        for _ in range(3):
            said, results = turn(server, history)
            history += [*said, *(results[::-1] or [{"role": "user", "content": "Again."}])]
    assert len(server.turns) == 3
    for earlier, later in pairwise(server.turns):
        assert later.cached >= earlier.length + earlier.written - 1
    _, first, second = server.turns[1].prompt.split("Got ")
    assert ("1}" in first, "2}" in second) == (True, True)
