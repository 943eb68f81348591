"""What a reply is made of, in any model's format: events, which each add to the earlier ones."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Reasoning:
    text: str


@dataclass(frozen=True)
class Text:
    text: str


@dataclass(frozen=True)
class ToolCall:
    """The start of a call, once its name is complete. The arguments follow."""

    index: int
    name: str


@dataclass(frozen=True)
class ToolArguments:
    index: int
    text: str  # a piece of a JSON object


Event = Reasoning | Text | ToolCall | ToolArguments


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
