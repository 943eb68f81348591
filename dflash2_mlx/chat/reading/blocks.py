"""Calls that one of mlx-lm's parsers reads. It takes a whole block, so nothing is streamed."""

import json
import re
from re import Match
from typing import Any

from .call_format import ParsedFormat
from .output import Output
from .scanner import SPACE, Reading, Scanner
from .schemas import declared_parameters
from .shapes import has_shape
from .spelling import FLAG, Spelling
from .tags import ANY_CLOSING

Call = tuple[str, str]  # name and arguments
NAME_WITHIN = 400  # characters from a block's start


class Blocks:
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
            calls = [_call(one) for one in (parsed if isinstance(parsed, list) else [parsed])]
        except Exception:  # each parser fails in its own way
            return []
        # GLM's parser names what it cannot read "unknown", and takes half a name for a whole one.
        unlisted = {name for name, _ in calls} - out.tools.keys()
        return [] if "unknown" in unlisted or (unlisted and not is_closed) else calls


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
