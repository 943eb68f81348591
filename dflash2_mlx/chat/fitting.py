"""Rewrites the messages and tools that a template would refuse or drop.

Each stays in its place, so that a longer conversation starts with the same text as a shorter one.
"""

import json
from collections.abc import Iterator
from copy import deepcopy
from hashlib import sha256
from itertools import chain, groupby, pairwise

from .grammars.schemas import properties
from .messages import REASONING_NAMES, Message
from .traits import Traits


def fitted(messages: list[Message], traits: Traits) -> list[Message]:
    if traits.calls and not traits.parallel_calls:
        messages = list(_one_call_a_turn(messages))
    if not traits.stray_results:
        messages = list(_stray_results_as_users(messages))
    messages = [_fit(message, index == 0, traits) for index, message in enumerate(messages)]
    if not traits.no_user and all(message["role"] != "user" for message in messages):
        messages.insert(int(messages[0]["role"] == "system"), {"role": "user", "content": ""})
    return messages if traits.adjacent_users else list(_users_joined(messages))


def fitted_tools(tools: list[dict], traits: Traits) -> list[dict]:
    """The tools, changed where this template could not write them.

    gpt-oss's template joins the default of a choice to a string, without converting it.
    """
    if traits.any_default:
        return tools
    tools = deepcopy(tools)
    for tool in tools:
        for schema in properties(tool["function"]["parameters"]).values():
            is_choice = isinstance(schema, dict) and (schema.get("enum") or schema.get("oneOf"))
            if is_choice and not isinstance(schema.get("default", ""), str):
                schema["default"] = json.dumps(schema["default"], ensure_ascii=False)
    return tools


def _fit(message: Message, is_first: bool, traits: Traits) -> Message:
    match message["role"]:
        case "system" if not (traits.system if is_first else traits.late_system):
            return _as_user("system", message)
        case "tool" if not traits.calls:
            return _as_user("tool_response", message)
        case "tool":
            return message | {"tool_call_id": _call_id(message["tool_call_id"], traits)}
        case "assistant":
            message = _with_calls(message, traits) if "tool_calls" in message else message
            if reasoning := message.get("reasoning_content"):
                return message | dict.fromkeys(REASONING_NAMES, reasoning)
    return message


def _as_user(tag: str, message: Message) -> Message:
    return {"role": "user", "content": f"<{tag}>\n{message['content']}\n</{tag}>"}


def _with_calls(message: Message, traits: Traits) -> Message:
    message = dict(message)
    calls = message.pop("tool_calls")
    if not traits.calls:
        written = [_as_text(call["function"], traits) for call in calls]
        return message | {"content": _paragraphs(message["content"], *written)}
    if not traits.text_and_reasoning_with_calls and (reasoning := message.get("reasoning_content")):
        message |= {"reasoning_content": _paragraphs(reasoning, message["content"]), "content": ""}
    return message | {"tool_calls": [_call(call, traits) for call in calls]}


def _as_text(function: dict, traits: Traits) -> str:
    """A call for a template that writes none. A model copies this form, so it is the one asked."""
    if traits.asked_format:
        return traits.asked_format.written(function["name"], function["arguments"])
    return "{name}({arguments})".format_map(function)


def _call(call: dict, traits: Traits) -> dict:
    function = call["function"]
    if not traits.arguments_as_text:
        function = function | {"arguments": json.loads(function["arguments"])}
    return call | {"id": _call_id(call["id"], traits), "function": function}


def _call_id(sent: str, traits: Traits) -> str:
    """A call's id in the form that this template accepts.

    Mistral's templates insist on nine letters or digits.
    """
    if traits.long_call_ids or (len(sent) == 9 and sent.isalnum()):
        return sent
    return sha256(sent.encode(errors="replace")).hexdigest()[:9]


def _one_call_a_turn(messages: list[Message]) -> Iterator[Message]:
    """Splits parallel calls into turns, for a template that writes only one.

    Each call goes just before its result, which such a template names after the last call.
    """
    starts = [n for n, message in enumerate(messages) if n == 0 or message["role"] != "tool"]
    for start, end in pairwise([*starts, len(messages)]):
        turn, *results = messages[start:end]
        if "tool_calls" not in turn:
            yield from (turn, *results)
            continue
        answers: dict[str, list[Message]] = {}
        for result in results:
            answers.setdefault(result["tool_call_id"], []).append(result)
        for call in turn["tool_calls"]:
            yield turn | {"tool_calls": [call]}
            yield from answers.pop(call["id"], [])
            turn = {"role": "assistant", "content": ""}
        yield from chain.from_iterable(answers.values())


def _stray_results_as_users(messages: list[Message]) -> Iterator[Message]:
    """Rewrites the results that follow no call, as when that was of a kind that is left out."""
    follows_calls = False
    for message in messages:
        if message["role"] != "tool":
            follows_calls = "tool_calls" in message
        elif not follows_calls:
            message = _as_user("tool_response", message)
        yield message


def _users_joined(messages: list[Message]) -> Iterator[Message]:
    for role, run in groupby(messages, key=lambda message: message["role"]):
        if role == "user":
            yield {"role": role, "content": _paragraphs(*(message["content"] for message in run))}
        else:
            yield from run


def _paragraphs(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))
