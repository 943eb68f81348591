"""A Responses request's tools, as one flat list of functions."""

from collections import Counter
from dataclasses import replace
from typing import Literal

from pydantic import BaseModel, Field

from ... import limits
from ...ask import Object
from ...errors import ApiError, invalid, unsupported
from ...tool_use import Tool, ToolUse, function_tool
from ..fields import ToolName, Tools

# The starts of the types of tools that OpenAI's own servers run.
_HOSTED = (
    "web_search",
    "file_search",
    "code_interpreter",
    "image_generation",
    "mcp",
    "tool_search",
    "clock",
    "programmatic_tool_calling",
)


class SentFunction(BaseModel):
    type: str = Field(examples=["function"], max_length=100)
    name: ToolName | None = None
    description: str | None = None
    parameters: Object | None = None
    strict: bool | None = None


class SentTool(SentFunction):
    tools: Tools[SentFunction] | None = None  # of a namespace


class NamedFunction(BaseModel):
    type: Literal["function"]
    name: str
    namespace: str | None = None


class AllowedFunctions(BaseModel):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: Tools[NamedFunction] = Field(min_length=1)


ToolChoice = Literal["none", "auto", "required"] | NamedFunction | AllowedFunctions


class Functions:
    """The model sees a function in a namespace as `namespace.name`."""

    def __init__(self, sent: list[SentTool]) -> None:
        self._tools: list[Tool] = []
        self._nested: dict[str, tuple[str, str]] = {}  # what the model writes, to its two names
        self._aliases: list[Tool] = []
        self._left_out: list[str] = []
        for index, tool in enumerate(sent):
            if tool.type.startswith(_HOSTED):
                self._left_out.append(tool.type)
            elif tool.type == "namespace":
                self._add_namespace(f"tools[{index}]", tool)
            else:
                name = _function_name(f"tools[{index}]", tool)
                self._tools.append(
                    function_tool(name, tool.description, tool.parameters, tool.strict)
                )
            if len(self._tools) > limits.TOOLS:
                raise invalid("tools", f"There are over {limits.TOOLS} functions. Send fewer.")
        self._add_bare_names()

    def use(self, choice: ToolChoice | None, parallel: bool) -> ToolUse:
        if isinstance(choice, NamedFunction):
            use = ToolUse.of(self._tools, "required", [self._chosen(choice)], parallel=False)
        elif isinstance(choice, AllowedFunctions):
            names = list(map(self._chosen, choice.tools))
            use = ToolUse.of(self._tools, choice.mode, names, parallel)
        else:
            use = ToolUse.of(self._tools, choice or "auto", parallel=parallel)
        known = use.known + self._aliases if use.known else []
        return replace(use, known=known, left_out=tuple(dict.fromkeys(self._left_out)))

    def named(self, written: str) -> Object:
        """The `name` of a function that the model has called, and its `namespace` if it has one."""
        if written not in self._nested:
            return {"name": written}
        namespace, name = self._nested[written]
        return {"name": name, "namespace": namespace}

    def _chosen(self, choice: NamedFunction) -> str:
        named = self.named(choice.name)
        return flat_name(name=named["name"], namespace=named.get("namespace", choice.namespace))

    def _add_namespace(self, where: str, group: SentTool) -> None:
        if not group.name:
            raise invalid(f"{where}.name", f"{where} is a namespace with no name. Give it one.")
        preface = group.description  # said once, with the first of its functions
        for index, tool in enumerate(group.tools or []):
            name = _function_name(f"{where}.tools[{index}]", tool)
            flat = flat_name(name, group.name)
            description = "\n\n".join(filter(None, [preface, tool.description]))
            self._tools.append(function_tool(flat, description, tool.parameters, tool.strict))
            self._nested[flat], preface = (group.name, name), None

    def _add_bare_names(self) -> None:
        """Instructions name a function without its namespace, so the model may call it that way."""
        functions = [tool["function"] for tool in self._tools]
        bare = [self.named(function["name"])["name"] for function in functions]
        counts = Counter(bare)
        for name, function in zip(bare, functions, strict=True):
            if name != function["name"] and counts[name] == 1 and name not in self._nested:
                self._nested[name] = self._nested[function["name"]]
                self._aliases.append({"function": function | {"name": name}})


def flat_name(name: str, namespace: str | None) -> str:
    return f"{namespace}.{name}" if namespace else name


def for_known_models_only(where: str, kind: str) -> ApiError:
    return unsupported(
        f"{where} of type {kind}",
        "Use function tools. Codex sends this for model names that it knows: "
        "name another model, such as dflash2.",
    )


def _function_name(where: str, tool: SentFunction) -> str:
    if tool.type != "function":
        raise for_known_models_only(where, tool.type)
    if not tool.name:
        raise invalid(f"{where}.name", f"{where} is a function with no name. Give it one.")
    return tool.name
