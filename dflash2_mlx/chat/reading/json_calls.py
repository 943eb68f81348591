"""Reads calls that are JSON objects, alone or in a list, even with damaged tags around them."""

import json
import re
from re import Match
from typing import Any

from .blocks import Blocks
from .call_format import JsonFormat, ParsedFormat
from .output import Output
from .scanner import SPACE
from .spelling import FLAG, Spelling
from .tags import ANY_CLOSING

_LABELS = {"name", "id", "type"}
_BETWEEN_CALLS = re.compile(rf"(?:[\s;,]|{ANY_CLOSING})*")
# Llama may put a token of its own before a call.
_BARE_LEAD = rf"{SPACE}(?:{FLAG}?<\|python_tag\|>{SPACE})?"
_BARE_HEAD = rf'(?:\[{SPACE})?\{{{SPACE}(?:"type": ?"function",{SPACE})?"name": ?"'


class JsonCalls(Blocks):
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
