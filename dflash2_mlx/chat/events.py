"""What a reply is made of, in any model's format. Each event adds to the earlier ones."""

from dataclasses import dataclass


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
