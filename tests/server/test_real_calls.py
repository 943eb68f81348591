"""A real model calls a tool and reads its result, on each API. Run with DFLASH2_REAL_CALLS=1.

It downloads 3.4 GB, takes 7 GB of memory in float32, and needs minutes on a CPU.
"""

import json
import os
from pathlib import Path

import pytest

from .process import server_process, wait_until
from .scripted import clients

pytestmark = pytest.mark.skipif(
    not os.environ.get("DFLASH2_REAL_CALLS"), reason="DFLASH2_REAL_CALLS is not set"
)

MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
TEMPLATE = Path(__file__).parents[2] / "docs" / "smollm2-tools.jinja"
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
FUNCTION = {"name": "get_temperature", "description": "Gets the temperature in a city."}
QUESTION = {"role": "user", "content": "What is the temperature in Paris?"}
CALL, RESULT = ("get_temperature", {"city": "Paris"}), "17 degrees"
OPTIONS = {"model": "x", "timeout": 1800}


@pytest.fixture(scope="module")
def server():
    flags = ["--model", MODEL, "--chat-template", TEMPLATE, "--dtype", "float32", "--temp", "0"]
    with server_process(*flags, "--max-context", 2048, ready=False) as process:
        wait_until(lambda: "Tools" in process.log or process.process.poll() is not None, 1800)
        process.wait_for_health()
        with clients(process.url) as server:
            yield server
        print(process.log)


def test_chat(server):
    tools = [{"type": "function", "function": FUNCTION | {"parameters": PARAMETERS}}]

    def reply(*later):
        return server.client.chat.completions.create(
            messages=[QUESTION, *later], tools=tools, max_tokens=48, **OPTIONS
        ).choices[0]

    first = reply()
    assert first.finish_reason == "tool_calls", first
    (call,) = first.message.tool_calls
    assert (call.function.name, json.loads(call.function.arguments)) == CALL
    second = reply(first.message, {"role": "tool", "tool_call_id": call.id, "content": RESULT})
    assert second.finish_reason == "stop" and "17" in second.message.content, second


def test_responses(server):
    tools = [{"type": "function", "parameters": PARAMETERS, **FUNCTION}]

    def reply(*later):
        return server.client.responses.create(
            input=[QUESTION, *later], tools=tools, max_output_tokens=48, **OPTIONS
        )

    (call,) = reply().output
    assert (call.name, json.loads(call.arguments)) == CALL
    result = {"type": "function_call_output", "call_id": call.call_id, "output": RESULT}
    assert "17" in reply(call, result).output_text


def test_messages_streamed(server):
    tools = [FUNCTION | {"input_schema": PARAMETERS}]

    def reply(*later):
        with server.anthropic.messages.stream(
            messages=[QUESTION, *later], tools=tools, max_tokens=48, **OPTIONS
        ) as stream:
            return stream.get_final_message()

    call = reply().content[-1]
    assert (call.name, call.input) == CALL
    result = {"type": "tool_result", "tool_use_id": call.id, "content": RESULT}
    second = reply({"role": "assistant", "content": [call]}, {"role": "user", "content": [result]})
    assert second.stop_reason == "end_turn" and "17" in second.content[-1].text
