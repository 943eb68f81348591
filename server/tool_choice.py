"""What `tools` and `tool_choice` come to."""

from collections.abc import Callable
from dataclasses import dataclass

from .errors import invalid
from .requests import AllowedToolsChoice, ChatRequest, Object, Tool


@dataclass(frozen=True)
class ToolUse:
    shown: list[Object]  # to the template, and so to the reader
    callable: list[Object]  # for a grammar. Showing the rest too keeps the cached prefix valid
    required: bool
    parallel: bool

    @property
    def is_strict(self) -> bool:
        return any(map(_is_strict, self.callable))

    @property
    def enforced(self) -> list[Object]:
        """The tools as the grammar gets them.

        Where the model may answer instead, only strict tools are held to their schemas.
        """
        return self.enforced_where(lambda tool: self.required)

    def enforced_where(self, is_held: Callable[[Object], bool]) -> list[Object]:
        """The same, holding only the strict tools and those that pass a test to their schemas.

        The tools that are neither strict nor held take any arguments.
        """
        return [
            tool if _is_strict(tool) or is_held(tool) else {"function": _any_arguments(tool)}
            for tool in self.callable
        ]

    @classmethod
    def of(cls, request: ChatRequest) -> "ToolUse":
        tools, choice = request.sent.get("tools") or [], request.tool_choice
        parallel = request.parallel_tool_calls is not False
        if isinstance(choice, Tool):
            return cls(tools, _named(tools, [choice]), True, False)
        if isinstance(choice, AllowedToolsChoice):
            allowed = _named(tools, choice.allowed_tools.tools)
            required = choice.allowed_tools.mode == "required"
            return cls(tools if required else allowed, allowed, required, parallel)
        if choice == "none":
            return cls([], [], False, parallel)
        if choice == "required" and not tools:
            raise invalid("tool_choice", "tool_choice requires a call, but there are no tools.")
        return cls(tools, tools, choice == "required", parallel)


def _is_strict(tool: Object) -> bool:
    return tool["function"].get("strict") is True


def _any_arguments(tool: Object) -> Object:
    return {"name": tool["function"]["name"], "parameters": {"type": "object"}}


def _named(tools: list[Object], wanted: list[Tool]) -> list[Object]:
    by_name = {tool["function"]["name"]: tool for tool in tools}
    names = dict.fromkeys(tool.function.name for tool in wanted)
    if missing := [name for name in names if name not in by_name]:
        raise invalid("tool_choice", f"tool_choice names {missing[0]!r}, which is not in tools.")
    return [by_name[name] for name in names]
