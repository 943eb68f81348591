"""A reply's events as one message, in OpenAI's shape."""

from collections.abc import Iterable
from typing import Any

from ..events import Event, Reasoning, Text, ToolArguments, ToolCall


def assistant_message(events: Iterable[Event]) -> dict[str, Any]:
    """A reply's events as one message for the history.

    `reasoning_content` and `tool_calls` only if there are any; beside calls, no text is None.
    """
    reasoning, content = [], []
    calls: dict[int, tuple[str, list[str]]] = {}
    for event in events:
        match event:
            case Reasoning(text):
                reasoning.append(text)
            case Text(text):
                content.append(text)
            case ToolCall(index, name):
                calls[index] = (name, [])
            case ToolArguments(index, text):
                calls[index][1].append(text)

    message: dict[str, Any] = {"role": "assistant", "content": "".join(content)}
    if reasoning:
        message["reasoning_content"] = "".join(reasoning)
    if calls:
        message["content"] = message["content"] or None
        message["tool_calls"] = [
            {"type": "function", "function": {"name": name, "arguments": "".join(pieces)}}
            for name, pieces in calls.values()
        ]
    return message
