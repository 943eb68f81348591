"""Lets a parser be written as if it had the whole text: a generator that yields to wait for more.

Only the start of a possible match is held back. So that time stays linear and the result does not
depend on how the text is split, a pattern has a bounded length and ends on a definite character.
"""

from collections.abc import Callable, Generator
from re import Match
from typing import TypeVar

import regex  # type: ignore[import-untyped]  # unlike `re`, it finds partial matches

from ..spelling import FLAG

T = TypeVar("T")
Reading = Generator[None, None, T]
Sink = Callable[[str], object]


def discard(text: str) -> None:
    pass


class Scanner:
    def __init__(self, parser: Callable[["Scanner"], Reading[None]]) -> None:
        self.has_ended = self.is_cut_off = False
        self.dropped = ""  # the start of a match, inside which the text ended
        self._text = ""
        self._since_mark: list[str] | None = None  # all that was unread at the mark, or came later
        self._parser = parser(self)
        self.feed("")

    def feed(self, text: str) -> None:
        self._text += text
        if self._since_mark is not None:
            self._since_mark.append(text)
        next(self._parser, None)

    def finish(self, cut_off: bool) -> None:
        self.has_ended, self.is_cut_off = True, cut_off
        self.feed("")

    def mark(self) -> None:
        """Starts a passage that is read on trial. `recall` or `rewind` ends it."""
        self._since_mark = [self._text]

    def recall(self) -> str:
        """The text that has been read since the mark."""
        text, self._since_mark = "".join(self._since_mark or ()), None
        return text[: len(text) - len(self._text)].replace(FLAG, "")

    def rewind(self) -> None:
        """Goes back to the mark."""
        self._text, self._since_mark = "".join(self._since_mark or ()), None

    def before(
        self, pattern: str, sink: Sink, whole: bool = True, flags: bool = False
    ) -> Reading[Match[str] | None]:
        """Hands on the text up to the next match, which stays unread; None if the text ends.

        The start of a match at the very end is handed on too if `whole`, and otherwise dropped.
        With `flags`, markers keep theirs, for a sink that is another scanner.
        """
        search = regex.compile(pattern).search
        while True:
            match = search(self._text, partial=not (self.has_ended and whole))
            start = match.start() if match else len(self._text)
            passed, self._text = self._text[:start], self._text[start:]
            if passed := passed if flags else passed.replace(FLAG, ""):
                sink(passed)
            if match and not match.partial:
                return match
            if self.has_ended:
                self.dropped, self._text = self._text, ""
                return None
            yield

    def until(self, pattern: str, sink: Sink) -> Reading[Match[str] | None]:
        """Like `before`, but also reads the match."""
        if match := (yield from self.before(pattern, sink)):
            self.skip(match[0])
        return match

    def skip(self, seen: str) -> None:
        """Reads the text that a match has just shown."""
        self._text = self._text[len(seen) :]

    def rest(self, sink: Sink) -> Reading[None]:
        yield from self.before("(?!)", sink)

    def peek(self, pattern: str, whole: bool = True) -> Reading[Match[str] | None]:
        """The match that starts right here, if any. `whole` is as in `before`."""
        match_here = regex.compile(pattern).match
        while (match := match_here(self._text, partial=True)) and match.partial:
            if self.has_ended:
                self._text = self._text if whole else ""
                return None
            yield
        return match

    def take(self, pattern: str, whole: bool = True) -> Reading[Match[str] | None]:
        """Like `peek`, but also reads the match."""
        if match := (yield from self.peek(pattern, whole)):
            self.skip(match[0])
        return match
