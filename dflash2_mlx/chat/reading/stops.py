"""Ends a text before its first stop string, without ever showing a part of one."""

from collections.abc import Sequence


class StopFilter:
    def __init__(self, stops: Sequence[str]) -> None:
        self.matched: str | None = None
        self._stops = [stop for stop in stops if stop]
        self._held = ""

    def feed(self, text: str) -> str:
        """Takes more text, and gives the part that is now safe to show."""
        text, self._held = self._held + text, ""
        # The first to end wins, as it would if the text came a character at a time.
        spans = [(at + len(stop), at) for stop in self._stops if (at := text.find(stop)) >= 0]
        if spans:
            end, start = min(spans)
            self.matched = text[start:end]
            return text[:start]
        safe = min((_possible_start(text, stop) for stop in self._stops), default=len(text))
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held


def _possible_start(text: str, stop: str) -> int:
    at = max(len(text) - len(stop), -1)
    while (at := text.find(stop[0], at + 1)) >= 0:
        if stop.startswith(text[at:]):
            return at
    return len(text)
