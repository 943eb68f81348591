"""A Messages request's tools, some of which wait until a search finds them."""

import json
from dataclasses import replace
from typing import Literal

from pydantic import BaseModel, Field

from ...ask import Object
from ...errors import invalid, unsupported
from ...tool_use import Mode, Tool, ToolUse, function_tool
from ..fields import Items, ToolName

# The starts of the types of tools that Anthropic's own servers run.
_HOSTED = ("web_search", "web_fetch", "code_execution", "tool_search_tool", "advisor", "mcp_")
_MODES: dict[str, Mode] = {"none": "none", "auto": "auto", "any": "required", "tool": "required"}


class MessagesTool(BaseModel):
    type: str | None = Field(None, examples=["custom"], max_length=100)
    name: ToolName | None = None
    description: str | None = None
    input_schema: Object | None = None
    input_examples: Items[Object] | None = None
    strict: bool | None = None
    defer_loading: bool | None = None


class MessagesToolChoice(BaseModel):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class Toolbox:
    """A deferred tool stays out of the system turn, and is defined where a message refers to it.

    So finding one extends the prompt, and does not rewrite its start.
    """

    def __init__(self, sent: list[MessagesTool]) -> None:
        self._tools: dict[str, Tool] = {}
        self._deferred: set[str] = set()
        self._found: set[str] = set()
        self._hosted = [tool.type for tool in sent if tool.type and tool.type.startswith(_HOSTED)]
        for index, tool in enumerate(sent):
            if tool.type not in self._hosted:
                self._add(f"tools[{index}]", tool)
        if self._hosted and not self._tools:
            remedy = "This server runs no tools. Give the model one that the client runs."
            raise unsupported(f"The tool {self._hosted[0]}", remedy)
        if any(kind.startswith("tool_search") for kind in self._hosted):
            self._deferred.clear()  # the search that would have found them is left out
        elif self._tools and self._deferred == self._tools.keys():
            raise invalid("tools", "Every tool is deferred. At least one must not be.")

    def definition(self, name: str) -> str:
        """The text for a reference to a tool. From then on, the model may call it."""
        if name not in self._tools:
            return f"The tool {name} is not available."
        self._found.add(name)
        function = self._tools[name]["function"]
        given = {key: value for key, value in function.items() if value is not None}
        written = json.dumps({"type": "function", "function": given}, ensure_ascii=False)
        return f"This function is now available:\n{written}"

    def use(self, choice: MessagesToolChoice | None) -> ToolUse:
        """Call it after the history has been read, with its references."""
        choice = choice or MessagesToolChoice(type="auto")
        only, parallel = [], not choice.disable_parallel_tool_use
        if choice.type == "tool":
            if choice.name is None:
                raise invalid("tool_choice.name", "A tool_choice of type tool needs its `name`.")
            only, parallel = [choice.name], False
        waiting = self._deferred - self._found - set(only)
        tools = [tool for name, tool in self._tools.items() if name not in waiting]
        use = ToolUse.of(tools, _MODES[choice.type], only, parallel)
        left_out = tuple(dict.fromkeys(self._hosted))
        return replace(use.hiding(self._deferred & self._found), left_out=left_out)

    def _add(self, where: str, tool: MessagesTool) -> None:
        if tool.type not in (None, "custom"):
            remedy = "The model does not know its schema. Send it with an `input_schema`."
            raise unsupported(f"{where} of type {tool.type}", remedy)
        if not tool.name:
            raise invalid(f"{where}.name", f"{where} has no name. Give it one.")
        description = tool.description
        if tool.input_examples:
            examples = json.dumps(tool.input_examples, ensure_ascii=False)
            description = f"{description or ''}\n\nExample inputs: {examples}".lstrip()
        self._tools[tool.name] = function_tool(
            tool.name, description, tool.input_schema, tool.strict
        )
        if tool.defer_loading:
            self._deferred.add(tool.name)
