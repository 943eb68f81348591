"""gpt-oss: a message has a channel, and a call is JSON sent to `functions.NAME`."""

import re

from .channels import CHANNEL, MESSAGE, START, Channels, recipient
from .json_grammar import json_arguments
from .lark import Lark, either
from .schemas import Schema
from .spelling import Spelling

_CALL, _CONSTRAIN = "<|call|>", "<|constrain|>"


class Harmony(Channels):
    call_format = "harmony"
    end, call_end = "<|end|>", _CALL
    tokens = frozenset({START, CHANNEL, MESSAGE, end, _CALL})
    reasoning_header, answer_header = f"{CHANNEL}analysis", f"{CHANNEL}final"

    def __init__(self, spelling: Spelling, end_tokens: set[int]) -> None:
        super().__init__(spelling)
        self._call_ends_reply = spelling.added[_CALL] in end_tokens

    def is_reasoning(self, header: str) -> bool:
        return re.search(rf"{re.escape(CHANNEL)}\s*analysis", header) is not None

    def called(self, header: str, tools: dict[str, Schema]) -> str | None:
        """The function that a message calls, on any channel: the model strays from `commentary`."""
        name = recipient(header)
        if name.startswith("functions."):
            return name.removeprefix("functions.")
        return name if name in tools else None

    def calls_rule(self, lark: Lark, tools: dict[str, Schema], parallel: bool) -> str:
        """The grammar's rule for one call, since the model ends its turn with each."""
        channel = lark.marker(f"{CHANNEL}commentary")
        content_type = f'(" "? {lark.marker(_CONSTRAIN)} "json" | " json")? {lark.marker(MESSAGE)}'
        options = []
        for name, parameters in tools.items():
            to = lark.marker(f" to=functions.{name}")
            # The model writes the first order, and its template the second.
            header = f"({channel} {to} | {to} {channel}) {content_type}"
            options.append(f"{header} {json_arguments(lark, parameters)}")
        return either(options) + ("" if self._call_ends_reply else f" {lark.marker(_CALL)}")
