"""Reads a call that is JSON inside Qwen's block, whole or with damaged tags around it."""

import json
import re
from typing import Any

from .blocks import Blocks
from .scanner import SPACE
from .spelling import Spelling
from .tags import ANY_CLOSING, QWEN

_LABELS = {"name", "id", "type"}


class JsonCalls(Blocks):
    def __init__(self, spelling: Spelling) -> None:
        super().__init__(spelling, QWEN.block, QWEN.block_end, _parse)
        self.opening = rf"(?:{self.opening}){{1,2}}(?={SPACE}\{{)"
        # No string in JSON has a line break, so a line that opens a block ends the one before it.
        self._closing = rf"{self._closing}|\n(?={spelling.pattern(QWEN.block)})"


def _parse(body: str, tools: object) -> dict[str, Any]:
    """Raises where a part of the block would be lost."""
    body = body.strip()
    call, end = json.JSONDecoder().raw_decode(body)
    if re.sub(ANY_CLOSING, "", body[end:]).strip():
        raise ValueError("There is text after the call.")
    if "arguments" in call:
        return call
    if call.keys() - _LABELS - {"parameters"}:
        raise ValueError("There are arguments beside the name.")
    return call | {"arguments": call.get("parameters")}  # the word that a tool's definition has
