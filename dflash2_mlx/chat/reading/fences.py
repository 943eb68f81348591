"""Follows Markdown's code fences through a text that comes in pieces."""

import re

_FENCE = re.compile(r"[ \t]*(`{3,}(?=[^`]*\Z)|~{3,})(.*)")
_LONGEST_LINE = 200  # no more of a line is needed to tell a fence


class Fences:
    def __init__(self) -> None:
        self._line, self._open_before_line = "", ""

    @property
    def open(self) -> str:
        """The marks of the fence that the text ends in, such as ```; empty outside one."""
        found, marks = _FENCE.match(self._line), self._open_before_line
        if not found:
            return marks
        if not marks:
            return found[1]
        return "" if found[1].startswith(marks) and not found[2].strip() else marks

    def feed(self, text: str) -> None:
        for number, piece in enumerate(text.split("\n")):
            if number:
                self._line, self._open_before_line = "", self.open
            self._line = (self._line + piece)[:_LONGEST_LINE]

    def pass_call(self) -> None:
        """Goes on after a call, which ends its line whatever it holds."""
        self.feed("\n")
