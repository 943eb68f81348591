"""Which tools the model is told of, and which it may or must call."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from .errors import invalid

Tool = dict[str, Any]  # {"function": {"name", "description", "parameters", "strict"}}
Mode = Literal["none", "auto", "required"]


@dataclass(frozen=True)
class ToolUse:
    shown: list[Tool]  # in the system turn. Showing those that are not callable keeps the prefix
    known: list[Tool]  # to the reader of the reply, which types arguments by their schemas
    callable: list[Tool]  # under a grammar
    required: bool
    parallel: bool
    left_out: tuple[str, ...] = ()  # the kinds of those that the server would have had to run

    @classmethod
    def of(
        cls, tools: list[Tool], mode: Mode, only: Sequence[str] = (), parallel: bool = True
    ) -> "ToolUse":
        """`only` names the tools that may be called, if not all may."""
        if mode == "none":
            return cls([], [], [], False, parallel)
        required, allowed = mode == "required", _named(tools, only) if only else tools
        if required and not tools:
            raise invalid("tool_choice", "tool_choice requires a call, but there are no tools.")
        shown = tools if required else allowed
        return cls(shown, shown, allowed, required, parallel)

    def hiding(self, names: set[str]) -> "ToolUse":
        """The same, with these tools kept out of the system turn, as a message defines them."""
        return replace(self, shown=[tool for tool in self.shown if name_of(tool) not in names])

    @property
    def is_strict(self) -> bool:
        return any(map(_is_strict, self.callable))

    @property
    def enforced(self) -> list[Tool]:
        """The tools as the grammar gets them.

        Where the model may answer instead, only strict tools are held to their schemas.
        """
        return self.enforced_where(lambda tool: self.required)

    def enforced_where(self, is_held: Callable[[Tool], bool]) -> list[Tool]:
        """The same, holding only the strict tools and those that pass a test to their schemas.

        The tools that are neither strict nor held take any arguments.
        """
        return [
            tool if _is_strict(tool) or is_held(tool) else {"function": _any_arguments(tool)}
            for tool in self.callable
        ]


def function_tool(name: str, description: str | None, parameters: Any, strict: bool | None) -> Tool:
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": function | {"strict": strict or None}}


def name_of(tool: Tool) -> str:
    return tool["function"]["name"]


def _is_strict(tool: Tool) -> bool:
    return tool["function"].get("strict") is True


def _any_arguments(tool: Tool) -> dict[str, Any]:
    return {"name": name_of(tool), "parameters": {"type": "object"}}


def _named(tools: list[Tool], names: Sequence[str]) -> list[Tool]:
    by_name = {name_of(tool): tool for tool in tools}
    if missing := [name for name in names if name not in by_name]:
        raise invalid("tool_choice", f"tool_choice names {missing[0]!r}, which is not in tools.")
    return [by_name[name] for name in dict.fromkeys(names)]
