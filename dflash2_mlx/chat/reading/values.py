"""A parameter's bare text to JSON, as it comes. The schema tells `007` the string from a number."""

import json
import re
from contextlib import suppress
from typing import NoReturn

from pydantic_core import from_json

from ..grammars.schemas import kind_of
from .scanner import Sink

MAX_DEPTH = 150  # clients' parsers recurse

_SCALAR = r"true|false|null|-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?"
_TOKEN = re.compile(rf'[ \t\r\n]*(?:(?P<mark>[][{{}},:"])|(?:{_SCALAR})(?=[] \t\r\n,}}]))')
_IN_STRING = re.compile(r'(?:[^"\\]|\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})+|"')
_CONTROLS = {code: json.dumps(chr(code))[1:-1] for code in range(32)}

# What may come next, as marks. 0 stands for any scalar.
_VALUE, _KEY, _COLON = '[{"0', '"', ":"
_FILLERS = {_VALUE: "null", _KEY: '"": null', _COLON: ": null"}

# Unless it can only be a string, a value is held for this many characters to see what it is.
LOOK_AHEAD = 128
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
_PYTHON_TOKEN = re.compile(r"""(?s)(["'])((?:(?!\1)[^\\]|\\.)*+)(\1?)|\b(?:True|False|None)\b""")
_PYTHON_ESCAPES = {"\\'": "'", '"': '\\"', "\\x": "\\u00"}


class JsonPrefix:
    """Passes on an array or an object as it comes, while it is the start of valid JSON."""

    def __init__(self, starts: str = _VALUE) -> None:
        """`starts` has the marks that the text may begin with."""
        self._held = ""  # an unfinished token, or everything from the first fault on
        self._closers = ""  # innermost first
        self._expected = starts
        self._is_in_string = False

    @property
    def is_whole(self) -> bool:
        return not (self._expected or self._held.strip(" \t\r\n"))

    @property
    def closing(self) -> str:
        """The text that would make valid JSON of what has been passed on."""
        return '"' * self._is_in_string + _FILLERS.get(self._expected, "") + self._closers

    def feed(self, text: str) -> str:
        """Takes more text, and gives what is now known to be good, with the control characters in
        its strings escaped."""
        text, at, good = self._held + text, 0, []
        while token := (_IN_STRING if self._is_in_string else _TOKEN).match(text, at):
            if self._is_in_string:
                self._is_in_string = token[0] != '"'
                good.append(token[0].translate(_CONTROLS))
            elif (mark := token["mark"] or "0") in self._expected and self._has_room:
                self._advance(mark)
                good.append(token[0])
            else:
                break
            at = token.end()
        self._held = text[at:]
        return "".join(good)

    @property
    def _has_room(self) -> bool:
        return len(self._closers) < MAX_DEPTH

    def _advance(self, mark: str) -> None:
        self._is_in_string = mark == '"'
        match mark:
            case "[":
                self._closers, self._expected = "]" + self._closers, _VALUE + "]"
            case "{":
                self._closers, self._expected = "}" + self._closers, _KEY + "}"
            case "," | ":":
                self._expected = _KEY if mark == "," and self._closers[0] == "}" else _VALUE
            case '"' if "0" not in self._expected:
                self._expected = _COLON
            case _:
                self._closers = self._closers.removeprefix(mark)
                self._expected = self._closers and "," + self._closers[0]


class ValueWriter:
    def __init__(self, key: str, kinds: frozenset[str], write: Sink) -> None:
        self._key, self._kinds, self._write = _quoted(key), kinds, write
        self._json = JsonPrefix()
        self._pieces: list[str] = []
        self._length = 0
        self._streams: str | None = None  # "string" or "json", once that is settled
        write(f"{self._key}: ")
        if kinds == {"string"}:
            self._stream("string")

    @property
    def text(self) -> str:
        """The value so far, as it was written."""
        return "".join(self._pieces)

    def feed(self, text: str) -> None:
        self._pieces.append(text)
        self._length += len(text)
        if self._streams:
            self._pass_on(text)
        elif self._length - len(text) <= LOOK_AHEAD < self._length:
            self._settle(self.text[:LOOK_AHEAD])

    def close(self) -> None:
        if self._streams == "string":
            self._write('"')
        elif not self._streams:
            self._write(_typed(self.text, self._kinds))
        elif not self._json.is_whole:
            # What was sent cannot be taken back, but of a repeated key parsers keep the last.
            whole = _typed(self.text, self._kinds)
            self._write(f"{self._json.closing}, {self._key}: {whole}")

    def _settle(self, start: str) -> None:
        """Decides whether a value is a string, if its beginning already tells.

        A value that could still be either stays held to its end.
        """
        is_json = _container_begun(start) in self._kinds
        if is_json != ("string" in self._kinds):
            self._stream("json" if is_json else "string")

    def _stream(self, kind: str) -> None:
        self._streams = kind
        self._write('"' if kind == "string" else "")
        self._pass_on(self.text)

    def _pass_on(self, text: str) -> None:
        self._write(_quoted(text)[1:-1] if self._streams == "string" else self._json.feed(text))


def _container_begun(start: str) -> str | None:
    with suppress(ValueError):
        if start.lstrip().startswith(("[", "{")):
            return kind_of(from_json(re.sub(r"[\0-\x1f]", " ", start), allow_partial=True))
    return None


def _typed(text: str, kinds: frozenset[str]) -> str:
    """A value's text as JSON of the schema's type.

    What cannot be read as the schema's type goes on as a string, for the tool to refuse.
    """
    bare = text.strip(" \t\r\n")
    with suppress(ValueError, RecursionError):
        if "string" not in kinds:
            return _checked(_PYTHON_TOKEN.sub(_as_json, bare))
        if bare == text and kind_of(json.loads(text)) in kinds - {"string"}:
            return _checked(text)
    return _quoted(text)


def _as_json(token: re.Match[str]) -> str:
    """One of Python's words or strings, in JSON. A JSON string stays as it is."""
    if not token[1]:
        return _PYTHON_WORDS[token[0]]
    text = re.sub(r'(?s)\\.|"', lambda found: _PYTHON_ESCAPES.get(found[0], found[0]), token[2])
    return f'"{text}"' if token[3] else token[0]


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
