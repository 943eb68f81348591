"""The tools that a client offers, and the calls in its history."""

import json
from typing import Any

from pydantic_core import from_json

from ..checks import check_utf8
from ..errors import DFlashError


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
    function = _function(where, call)
    arguments = function.get("arguments", "")
    text = arguments if isinstance(arguments, str) else _json(arguments)
    check_utf8(where, text)
    return {
        "id": str(call.get("id") or where),
        "type": "function",
        "function": {"name": function["name"], "arguments": _whole_object(text)},
    }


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
    if _object(text) is not None:
        return text
    # A reply that reached its token limit leaves a call cut off, and clients send that back.
    begun = _object(text, allow_partial="trailing-strings")
    return _json({"arguments": text} if begun is None else begun)


def _object(text: str, **options: Any) -> dict | None:
    try:
        value = from_json(text, **options)
    except ValueError:
        return None
    return value if isinstance(value, dict) else None


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
