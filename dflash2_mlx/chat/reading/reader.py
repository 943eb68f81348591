"""Reads one reply, a token at a time."""

from collections.abc import Callable

from ..events import Event
from .output import Output
from .scanner import Scanner


class ReplyReader:
    def __init__(self, spell: Callable[[int], str], scanner: Scanner, output: Output) -> None:
        self.reasoning_tokens = 0  # with the markers that open and close the reasoning
        self._spell, self._scanner, self._output = spell, scanner, output

    @property
    def stopped(self) -> bool:
        """Whether a stop string or the last allowed call has ended the reply."""
        return self._output.stopped

    @property
    def stop_string(self) -> str | None:
        """The one that has ended the reply, if any has."""
        return self._output.stop_string

    @property
    def calls(self) -> int:
        return self._output.calls

    @property
    def has_open_call(self) -> bool:
        """Whether the last call's arguments are unfinished."""
        return self._output.has_open_call

    def feed(self, token: int) -> list[Event]:
        """Takes any token but the end token, and gives the events that it completes."""
        was_reasoning = self._output.is_reasoning
        self._scanner.feed(self._spell(token))
        self.reasoning_tokens += was_reasoning or self._output.is_reasoning
        return self._output.drain()

    def finish(self, cut_off: bool) -> list[Event]:
        """Ends the reply, and gives what was held back. The arguments of a call that is cut off
        stay unfinished."""
        self._scanner.finish(cut_off)
        self._output.flush()
        return self._output.drain()
