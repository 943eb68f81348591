"""The formats of calls in running text: those with a name, and those that a template shows."""

import json
import pkgutil
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from importlib import import_module
from typing import Any

from mlx_lm import tool_parsers

from ...errors import BadValue
from ..tags import QWEN

QWEN_TAGS = "qwen3_coder"
ARGUMENT_KEYS = ("arguments", "parameters")  # the second is the word in a tool's definition

_MARKER = r"<[^<>\s]+>|\[[A-Z_]+\]"
_OBJECT = r"""\{\s*["'](?:name|arguments|parameters)["']\s*:"""
_INSTRUCTION = re.compile(rf"({_MARKER})(\s*\[?\s*)(?={_OBJECT})")


@dataclass(frozen=True)
class ParsedFormat:
    """A format that one of mlx-lm's parsers reads."""

    name: str
    start: str
    end: str
    parser: Callable[..., Any]


@dataclass(frozen=True)
class JsonFormat:
    """A call is an object with a name and arguments, alone or in a list."""

    start: str  # empty if nothing marks a call, which is then the whole answer
    end: str
    before: str = ""  # between the markers and the object: white space, and a list's bracket
    after: str = ""
    key: str = "arguments"

    @property
    def name(self) -> str:
        return f"JSON after {self.start}" if self.start else "bare JSON"

    def written(self, name: str, arguments: str) -> str:
        call = f'{{"name": {json.dumps(name)}, "{self.key}": {arguments}}}'
        return self.start + self.before + call + self.after + self.end


CallFormat = ParsedFormat | JsonFormat

QWEN_JSON = JsonFormat(QWEN.block, QWEN.block_end, "\n", "\n")
_JSON_FORMATS = {"json_tools": QWEN_JSON, "bare_json": JsonFormat("", "", key="parameters")}


def format_names() -> list[str]:
    return sorted({*_JSON_FORMATS, *(m.name for m in pkgutil.iter_modules(tool_parsers.__path__))})


def named_format(name: str) -> CallFormat:
    if name in _JSON_FORMATS:
        return _JSON_FORMATS[name]
    if name not in format_names():
        raise BadValue(
            "tool_call_format",
            f"{name!r:.80} is no format of tool calls. Choose from {', '.join(format_names())}.",
        )
    module = import_module(f"{tool_parsers.__name__}.{name}")
    return ParsedFormat(name, module.tool_call_start, module.tool_call_end, module.parse_tool_call)


def rendered_format(text: str, name: str, arguments: dict[str, str]) -> CallFormat | None:
    """The format of `text`, which is this call as a template writes it."""
    # Qwen's tags come first, as GLM's parser takes anything between the same markers.
    for each in map(named_format, [QWEN_TAGS, *format_names()]):
        is_json = isinstance(each, JsonFormat) or re.search(_OBJECT, text)
        if isinstance(each, ParsedFormat) and not is_json and each.start in text:
            body = text.partition(each.start)[2]
            with suppress(Exception):  # each parser fails in its own way
                parsed = each.parser(body.partition(each.end)[0] if each.end else body, [])
                call = parsed[0] if isinstance(parsed, list) else parsed
                if (call["name"], call["arguments"]) == (name, arguments):
                    return each
    for brace in re.finditer(r"\{", text):
        with suppress(ValueError):
            call, end = json.JSONDecoder().raw_decode(text, brace.start())
            for key in ARGUMENT_KEYS:
                if call.get("name") == name and call.get(key) in (arguments, json.dumps(arguments)):
                    return _between(text[: brace.start()], text[end:], key)
    return None


def instructed_format(prompt: str, tool_name: str) -> JsonFormat | None:
    """The format that a prompt asks for with an example. It offers the tool of this name."""
    for found in _INSTRUCTION.finditer(prompt):
        start, before = found.groups()
        rest = prompt[found.end() :]
        end = re.sub(r"^(<\|?|\[)", r"\1/", start)
        example, is_closed, _ = rest.partition(end)
        example = example if is_closed else rest.partition("\n")[0]
        keys = [key for key in ARGUMENT_KEYS if key in example]
        if keys and tool_name not in example:  # or else it is the list of tools
            after = before[::-1].replace("[", "]")
            return JsonFormat(start, end if is_closed else "", before, after, keys[0])
    return None


def _between(head: str, tail: str, key: str) -> JsonFormat | None:
    """The format of a call whose object stands between these texts."""
    opening = re.fullmatch(rf"\s*?((?:{_MARKER})*|\w+)(\s*\[?\s*)", head)
    closing = re.fullmatch(rf"(\s*\]?\s*)((?:{_MARKER})?)(?:\s|{_MARKER})*", tail)
    if not (opening and closing):
        return None
    return JsonFormat(opening[1], closing[2], opening[2], closing[1], key)
