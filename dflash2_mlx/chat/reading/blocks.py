"""Calls that are read as a whole block, and so are not streamed: JSON, and mlx-lm's formats."""

import json
import re
from re import Match
from typing import Any

from ..grammars.schemas import declared_parameters
from ..spelling import FLAG, SPACE, Spelling
from ..tags import ANY_CLOSING
from .call_format import JsonFormat, ParsedFormat
from .output import Output
from .scanner import Reading, Scanner
from .shapes import has_shape

Call = tuple[str, str]  # name and arguments
NAME_WITHIN = 400  # characters from a block's start

_LABELS = {"name", "id", "type"}
_BETWEEN_CALLS = re.compile(rf"(?:[\s;,]|{ANY_CLOSING})*")
_KEY_AND_VALUE = re.compile(r"<arg_key>([^<>]+)</arg_key>[^<]*<arg_value>(.*?)</arg_value>", re.S)
# Llama may put a token of its own before a call.
_BARE_LEAD = rf"{SPACE}(?:{FLAG}?<\|python_tag\|>{SPACE})?"
_BARE_HEAD = rf'(?:\[{SPACE})?\{{{SPACE}(?:"type": ?"function",{SPACE})?"name": ?"'


class Blocks:
    """Calls that one of mlx-lm's parsers reads."""

    def __init__(self, spelling: Spelling, calls: ParsedFormat) -> None:
        self._format = calls
        self.opening = SPACE + spelling.pattern(calls.start)
        self._closing = spelling.any_of([calls.end] if calls.end else [])  # Mistral has none
        self._stray = f"{SPACE}(?:{self._closing}|{ANY_CLOSING})"

    def accepts(self, opening: Match[str], out: Output) -> bool:
        return True

    def read(self, scan: Scanner, out: Output, opening: Match[str]) -> Reading[None]:
        pieces: list[str] = []
        closing = yield from scan.until(self._closing, pieces.append)
        body, is_closed = "".join(pieces), closing is not None
        calls = self._parsed(body, out, is_closed)
        is_whole = is_closed or not scan.is_cut_off
        if calls and is_whole and self._may_go_on(*calls[-1], out):
            is_whole = is_closed and not (yield from self._line_goes_on(scan))
        for number, (name, arguments) in enumerate(calls, 1):
            out.start_call(name)
            out.arguments(arguments)
            if is_whole or number < len(calls):
                out.end_call()
            else:
                out.abandon_call()
        if not calls and (broken := _broken_call(body, out)):
            out.start_call(broken[0])
            out.arguments(broken[1])
            out.abandon_call()
        elif not calls:
            out.text((opening[0] + body + (closing[0] if closing else "")).replace(FLAG, ""))
        while calls and (yield from scan.take(self._stray, whole=False)):
            pass

    def _may_go_on(self, name: str, arguments: str, out: Output) -> bool:
        """Whether the model may have meant to give the call another parameter."""
        declared = declared_parameters(out.tools.get(name, {}))
        lacks_one = any(f"{json.dumps(key)}: " not in arguments for key in declared)
        return lacks_one and bool(self._format.end)

    def _line_goes_on(self, scan: Scanner) -> Reading[bool]:
        """Whether text follows the closing marker, which may then stand for an opening tag."""
        expected = rf"[ \t\r]{{0,8}}(?:\n|<\||{FLAG}|{self.opening}|{self._closing})"
        if (yield from scan.peek(expected, whole=False)):
            return False
        return (yield from scan.peek(r"(?s).")) is not None

    def _parsed(self, body: str, out: Output, is_closed: bool) -> list[Call]:
        if not has_shape(self._format.name, body):
            return []
        tools = [
            {"type": "function", "function": {"name": name, "parameters": parameters}}
            for name, parameters in out.tools.items()
        ]
        try:
            parsed = self._format.parser(body, tools)
            if self._format.name in ("glm47", "laguna"):
                _restore_white_space(parsed["arguments"], body)
            calls = [_call(one) for one in (parsed if isinstance(parsed, list) else [parsed])]
        except Exception:  # each parser fails in its own way
            return []
        # GLM's parser names what it cannot read "unknown", and takes half a name for a whole one.
        unlisted = {name for name, _ in calls} - out.tools.keys()
        return [] if "unknown" in unlisted or (unlisted and not is_closed) else calls


def _restore_white_space(arguments: dict[str, Any], body: str) -> None:
    """GLM's parser strips each string, and with that an edit's indentation or a file's last line
    break. The templates put nothing around a value."""
    for key, text in _KEY_AND_VALUE.findall(body):
        if arguments.get(key.strip()) == text.strip():
            arguments[key.strip()] = text


def _call(parsed: dict[str, Any]) -> Call:
    name, arguments = parsed["name"], parsed.get("arguments") or {}
    if not (name and name.isprintable()):
        raise ValueError(name)
    if not isinstance(arguments, str):
        arguments = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
    return name, arguments.encode(errors="backslashreplace").decode()  # half a surrogate pair


def _broken_call(body: str, out: Output) -> Call | None:
    """The tool that a block names though it breaks its format, and what follows the name."""
    names = "|".join(map(re.escape, out.tools))
    found = re.search(rf'(?<![\w-])({names})(?=[^\w.-])(",\s*"arguments":\s*)?', body[:NAME_WITHIN])
    return (found[1], body[found.end() :]) if found else None


class JsonCalls(Blocks):
    """Calls that are JSON objects, alone or in a list, even with damaged tags around them."""

    def __init__(self, spelling: Spelling, calls: JsonFormat) -> None:
        super().__init__(spelling, ParsedFormat(calls.name, calls.start, calls.end, _parse))
        self._is_bare = not calls.start
        if self._is_bare:
            self.opening = rf'{_BARE_LEAD}(?={_BARE_HEAD}(?P<called>[^"\n]{{1,256}})")'
            return
        self.opening = rf"(?:{self.opening}){{1,2}}(?={SPACE}(?:\[{SPACE})?\{{)"
        # No string in JSON has a line break, so a line that opens a block ends the one before it.
        self._closing = rf"{self._closing}|\n(?={spelling.pattern(calls.start)})"

    def accepts(self, opening: Match[str], out: Output) -> bool:
        """Without a marker, only a tool's name at the answer's start tells a call from data."""
        return not self._is_bare or (opening["called"] in out.tools and not out.has_text)

    def _may_go_on(self, name: str, arguments: str, out: Output) -> bool:
        return False  # its last brace has ended it


def _parse(body: str, tools: object) -> list[dict[str, Any]]:
    """Raises where a part of the block would be lost."""
    calls, rest = [], body.strip()
    while rest:
        value, end = json.JSONDecoder(object_pairs_hook=_without_repeats).raw_decode(rest)
        calls += value if isinstance(value, list) else [value]
        rest = _BETWEEN_CALLS.sub("", rest[end:], count=1)
    return list(map(_with_arguments, calls))


def _without_repeats(members: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(whole := dict(members)) < len(members):
        raise ValueError("A key is repeated.")
    return whole


def _with_arguments(call: dict[str, Any]) -> dict[str, Any]:
    key = "arguments" if "arguments" in call else "parameters"  # the word in a tool's definition
    if call.keys() - _LABELS - {key}:
        raise ValueError("There are arguments beside the name.")
    return {"name": call["name"], "arguments": call.get(key)}
