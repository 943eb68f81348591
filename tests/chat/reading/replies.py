"""Scripted replies, and tools for them to call."""

import json
from functools import cache

import jiter

from dflash2_mlx.chat.events import assistant_message
from dflash2_mlx.chat.reading.format import reply_format
from tests.support.formats import family_tokenizer

QUESTION = [{"role": "user", "content": "Hello"}]


def tool(name, required=(), **properties):
    parameters = {"type": "object", "properties": properties, "required": list(required)}
    function = {"name": name, "description": "A tool.", "parameters": parameters}
    return {"type": "function", "function": function}


TOOLS = [
    tool("write", ["text"], text={"type": "string"}, lines={"type": "array"}),
    tool("wait", seconds={"type": "integer"}),
]


@cache
def format_of(family):
    return reply_format(family_tokenizer(family))


@cache
def prompt_of(family, **variables):
    return family_tokenizer(family).apply_chat_template(
        QUESTION, tools=TOOLS, tokenize=False, add_generation_prompt=True, **variables
    )


def encode(family, *pieces):
    """A marker that is split between two pieces is spelled out, not given as its token."""
    tokenizer = family_tokenizer(family)
    return [token for text in pieces for token in tokenizer.encode(text, add_special_tokens=False)]


def reader_of(family, tools=TOOLS, prompt=None, **options):
    return format_of(family).reader(prompt or prompt_of(family), tools, **options)


def run(reader, tokens, cut_off=False):
    events = [event for token in tokens for event in reader.feed(token)]
    return assistant_message(events + reader.finish(cut_off))


def read(family, *pieces, cut_off=False, **options):
    return run(reader_of(family, **options), encode(family, *pieces), cut_off)


def raw_calls(message):
    functions = [call["function"] for call in message.get("tool_calls", [])]
    return [(function["name"], function["arguments"]) for function in functions]


def calls(message):
    return [(name, json.loads(arguments)) for name, arguments in raw_calls(message)]


def written(message):
    """Each call's name and the text of its arguments, before an unfinished one was spoiled."""
    return [(name, leniently(text).get("INVALID_JSON", text)) for name, text in raw_calls(message)]


def leniently(text):
    """Arguments as Anthropic's SDK reads a stream of them."""
    return jiter.from_json(text.encode(), partial_mode=True)


def runnable(message, tools=TOOLS):
    """The calls of offered tools that a client could run, even one that completes partial JSON."""
    offered, found = {each["function"]["name"] for each in tools}, []
    for name, text in raw_calls(message):
        values = leniently(text)
        is_marked = values.pop("INVALID_JSON", None) is not None
        is_spoiled = is_marked and all(value in ({}, []) for value in values.values())
        if name in offered and not is_spoiled:
            found.append((name, values))
    return found


def qwen_call(name, **values):
    rows = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<tool_call>\n<function={name}>\n{rows}</function>\n</tool_call>"


def muse_call(name, **values):
    rows = "".join(
        f'<atem:parameter name="{key}">{value}</atem:parameter>\n' for key, value in values.items()
    )
    return (
        f' to={name}<|message|><atem:function_calls>\n<atem:invoke name="{name}">\n'
        f"{rows}</atem:invoke>\n</atem:function_calls>"
    )


def json_call(name, **values):
    call = json.dumps({"name": name, "arguments": values}, ensure_ascii=False)
    return f"<tool_call>\n{call}\n</tool_call>"


def harmony_call(name, **values):
    arguments = json.dumps(values, ensure_ascii=False)
    return f" to=functions.{name}<|channel|>commentary json<|message|>{arguments}"


# Each family's reasoning "Hmm é." up to where a call starts, and what opens an answer there.
REASONED = {
    "qwen": "Hmm é.\n</think>\n\n",
    "qwen3": "<think>\nHmm é.\n</think>\n\n",
    "muse": " to=self<|message|>Hmm é.<|eom|><|start|>assistant",
    "gpt-oss": "<|channel|>analysis<|message|>Hmm é.<|end|><|start|>assistant",
}
ANSWER = {
    "qwen": "",
    "qwen3": "",
    "muse": " to=user<|message|>",
    "gpt-oss": "<|channel|>final<|message|>",
}
CALL = {"qwen": qwen_call, "qwen3": json_call, "muse": muse_call, "gpt-oss": harmony_call}
BETWEEN_CALLS = {
    "qwen": "\n",
    "qwen3": "\n",
    "muse": "<|eom|><|start|>assistant",
    "gpt-oss": "<|end|><|start|>assistant",
}
TEXT = '    if a < b:\n\tprint("日本 🙂\\n")\n'


def answer(family, text):
    return REASONED[family] + ANSWER[family] + text


def two_calls(family):
    first, second = CALL[family]("write", text=TEXT, lines=[1, 2]), CALL[family]("wait")
    return REASONED[family] + first + BETWEEN_CALLS[family] + second
