"""Calls that one of mlx-lm's parsers reads. It takes a whole block, so nothing is streamed."""

import json
import re
from collections.abc import Callable
from re import Match
from typing import Any

from .output import Output
from .scanner import SPACE, Reading, Scanner
from .spelling import FLAG, Spelling
from .tags import ANY_CLOSING

Call = tuple[str, str]  # name and arguments
NAME_WITHIN = 400  # characters from a block's start


class Blocks:
    def __init__(
        self, spelling: Spelling, start: str, end: str, parser: Callable[..., Any]
    ) -> None:
        self._parser = parser
        self.opening = SPACE + spelling.pattern(start)
        self._closing = spelling.any_of([end] if end else [])  # Mistral has none
        self._stray = f"{SPACE}(?:{self._closing}|{ANY_CLOSING})"

    def accepts(self, opening: Match[str], out: Output) -> bool:
        return True

    def read(self, scan: Scanner, out: Output, opening: Match[str]) -> Reading[None]:
        pieces: list[str] = []
        closing = yield from scan.until(self._closing, pieces.append)
        body, is_closed = "".join(pieces), closing is not None
        calls = self._parsed(body, out, is_closed) or _salvaged(body, out)
        for number, (name, arguments) in enumerate(calls, 1):
            out.start_call(name)
            out.arguments(arguments)
            if is_closed or not scan.is_cut_off or number < len(calls):
                out.end_call()
        if not calls:
            out.text((opening[0] + body + (closing[0] if closing else "")).replace(FLAG, ""))
        while calls and (yield from scan.take(self._stray, whole=False)):
            pass

    def _parsed(self, body: str, out: Output, is_closed: bool) -> list[Call]:
        tools = [
            {"type": "function", "function": {"name": name, "parameters": parameters}}
            for name, parameters in out.tools.items()
        ]
        try:
            parsed = self._parser(body, tools)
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


def _salvaged(body: str, out: Output) -> list[Call]:
    """Makes the best of a call block that breaks its format.

    A broken block stays a call if it names a tool. What follows the name goes on as it is.
    """
    names = "|".join(map(re.escape, out.tools))
    found = re.search(rf'(?<![\w-])({names})(?=[^\w.-])(",\s*"arguments":\s*)?', body[:NAME_WITHIN])
    if not found:
        return []
    rest = body[found.end() :]
    closes_call = found[2] and rest.rstrip().endswith("}}")  # the last brace is not the arguments'
    return [(found[1], rest.rstrip()[:-1] if closes_call else rest)]
