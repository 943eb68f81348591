"""The tools that a client offers, and the calls and results in its history."""

import json
from collections import defaultdict, deque
from itertools import pairwise
from typing import Any

from pydantic_core import from_json

from ..checks import check_utf8
from ..errors import DFlashError
from .reading.output import WRITTEN_KEY

_NO_NAME = "unnamed"
_NO_RESULT = "[No result was sent for this call.]"


def plain_tools(tools: list[dict]) -> list[dict]:
    """Fills in what OpenAI lets a client leave out, as templates fail without it."""
    plain = []
    for index, tool in enumerate(tools):
        function = _function(f"tools[{index}]", tool)
        function.setdefault("description", "")
        function.setdefault("parameters", {"type": "object", "properties": {}})
        plain.append({"type": "function", "function": function})
    return plain


def plain_call(where: str, call: Any) -> dict:
    """A tool call in the form that templates take. Its arguments become a whole JSON object, in the
    client's own spelling if they were one."""
    match call:
        case {"function": dict(function)} if not function.get("name"):
            # A client sends back what a model once wrote, and its user cannot take that out.
            call = call | {"function": function | {"name": _NO_NAME}}
    function = _function(where, call)
    arguments = function.get("arguments", "")
    text = arguments if isinstance(arguments, str) else _json(arguments)
    check_utf8(where, text)
    return {
        "id": str(call.get("id") or where),
        "type": "function",
        "function": {"name": function["name"], "arguments": _whole_object(text)},
    }


def results_in_call_order(messages: list[dict]) -> list[dict]:
    """Puts the results of each turn's calls right after it, in the order of the calls.

    Templates such as Qwen's print no ids, so only its place tells the model whose a result is.
    """
    turns = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    ordered = messages[: turns[0]] if turns else messages
    for start, end in pairwise([*turns, len(messages)]):
        turn, *later = messages[start:end]
        ordered += [turn, *_paired(turn.get("tool_calls", []), later)]
    return ordered


def _paired(calls: list[dict], later: list[dict]) -> list[dict]:
    """The results of `calls`, and then the other messages.

    A result with no id, or with one that no call has, answers the first call that is left.
    """
    places: dict[str, deque[int]] = defaultdict(deque)  # some clients give all calls one id
    for place, call in enumerate(calls):
        places[call["id"]].append(place)
    results, strays, others = {}, [], []
    for message in later:
        if message["role"] != "tool" or not calls:
            others.append(message)
        elif waiting := places.get(message["tool_call_id"]):
            results[waiting.popleft()] = message
        else:
            strays.append(message)
    left = [place for place in range(len(calls)) if place not in results]
    # A second result for one call must not pass for another's.
    repeats = [each for each in strays if each["tool_call_id"] in places]
    unnamed = [each for each in strays if each["tool_call_id"] not in places]
    results |= zip(left, unnamed, strict=False)
    spare = repeats + unnamed[len(left) :]
    answered = calls if spare else calls[: max(results, default=-1) + 1]
    paired = [
        results.get(place, {"role": "tool", "content": _NO_RESULT})
        | {"tool_call_id": call["id"], "name": call["function"]["name"]}
        for place, call in enumerate(answered)
    ]
    return paired + spare + others


def _function(where: str, holder: Any) -> dict:
    match holder:
        case {"function": {"name": str(name)} as function} if name:
            return {key: value for key, value in function.items() if value is not None}
    raise DFlashError(
        f"{where} is not a function with a name. "
        'Send it like {"type": "function", "function": {"name": "..."}}.'
    )


def _whole_object(text: str) -> str:
    if text.strip() in ("", "null"):
        return "{}"
    # An unfinished call comes back too: as we spoiled it, or as a lenient parser read that.
    begun = _object(text, allow_partial="trailing-strings")
    if begun and isinstance(written := begun.get(WRITTEN_KEY), str):
        text, begun = written, _object(written or "{}", allow_partial="trailing-strings")
    if _object(text) is not None:
        return text
    return _json({"arguments": text} if begun is None else begun)


def _object(text: str, **options: Any) -> dict | None:
    try:
        value = from_json(text, **options)
    except ValueError:
        return None
    return value if isinstance(value, dict) else None


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
