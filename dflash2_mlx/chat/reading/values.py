"""A parameter's bare text to JSON, as it comes. The schema tells `007` the string from a number."""

import json
from contextlib import suppress
from typing import NoReturn

from pydantic_core import from_json

from .scanner import Sink
from .schemas import kind_of

# Unless it can only be a string, a value is held for this many characters to see what it is.
LOOK_AHEAD = 128
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}


class ValueWriter:
    def __init__(self, kinds: frozenset[str], write: Sink) -> None:
        self._kinds, self._write = kinds, write
        self._held: list[str] = []
        self._length = 0
        self._streams: str | None = None  # "string" or "json", once that is settled
        if kinds == {"string"}:
            self._stream("string")

    def feed(self, text: str) -> None:
        if self._streams:
            self._write(_quoted(text)[1:-1] if self._streams == "string" else text)
            return
        self._held.append(text)
        self._length += len(text)
        if self._length - len(text) <= LOOK_AHEAD < self._length:
            self._settle("".join(self._held)[:LOOK_AHEAD])

    def close(self) -> None:
        if self._streams == "string":
            self._write('"')
        elif not self._streams:
            self._write(_typed("".join(self._held), self._kinds))

    def _settle(self, start: str) -> None:
        """A value that could still be either stays held to its end."""
        is_json = _container_begun(start) in self._kinds
        if is_json != ("string" in self._kinds):
            self._stream("json" if is_json else "string")

    def _stream(self, kind: str) -> None:
        self._streams = kind
        self._write('"' if kind == "string" else "")
        self.feed("".join(self._held))


def _container_begun(start: str) -> str | None:
    with suppress(ValueError):
        if start.lstrip().startswith(("[", "{")):
            return kind_of(from_json(start, allow_partial=True))
    return None


def _typed(text: str, kinds: frozenset[str]) -> str:
    """What cannot be read as the schema's type goes on as a string, for the tool to refuse."""
    bare = text.strip(" \t\r\n")
    with suppress(ValueError, RecursionError):
        if "string" not in kinds:
            return _checked(_PYTHON_WORDS.get(bare, bare))
        if bare == text and kind_of(json.loads(text)) in kinds - {"string"}:
            return _checked(text)
    return _quoted(text)


def _checked(text: str) -> str:
    try:
        json.loads(text, parse_constant=_refuse)
    except json.JSONDecodeError:  # perhaps only for a raw line break in a string
        return json.dumps(json.loads(text, strict=False), allow_nan=False)
    return text


def _refuse(constant: str) -> NoReturn:
    raise ValueError(constant)


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
