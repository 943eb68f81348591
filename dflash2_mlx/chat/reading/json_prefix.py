"""Passes on an array or an object as it comes, for as long as it is the start of valid JSON."""

import json
import re

MAX_DEPTH = 150  # clients' parsers recurse

_SCALAR = r"true|false|null|-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?"
_TOKEN = re.compile(rf'[ \t\r\n]*(?:(?P<mark>[][{{}},:"])|(?:{_SCALAR})(?=[] \t\r\n,}}]))')
_IN_STRING = re.compile(r'(?:[^"\\]|\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})+|"')
_CONTROLS = {code: json.dumps(chr(code))[1:-1] for code in range(32)}

# What may come next, as marks. 0 stands for any scalar.
_VALUE, _KEY, _COLON = '[{"0', '"', ":"
_FILLERS = {_VALUE: "null", _KEY: '"": null', _COLON: ": null"}


class JsonPrefix:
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
