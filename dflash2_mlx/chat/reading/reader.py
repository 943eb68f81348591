"""Reads one reply, a token at a time."""

from ..events import Event
from .output import Output
from .scanner import Scanner
from .spelling import Speller


class ReplyReader:
    def __init__(self, spell: Speller, scanner: Scanner, output: Output) -> None:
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
    def is_reasoning(self) -> bool:
        return self._output.is_reasoning

    @property
    def is_inside_a_character(self) -> bool:
        return self._spell.is_inside_a_character

    @property
    def holds_whole_calls(self) -> bool:
        """Whether the reasoning so far ends with whole calls, which an end token would make."""
        return self._output.trial is not None and self._output.trial.has_whole_calls

    def feed(self, token: int) -> list[Event]:
        """Takes any token but the end token, and gives the events that it completes."""
        was_reasoning = self._output.is_reasoning
        self._scanner.feed(self._spell(token))
        self.reasoning_tokens += was_reasoning or self._output.is_reasoning
        return self._output.drain()

    def finish(self, cut_off: bool) -> list[Event]:
        """Ends the reply, and gives what was held back. An unfinished call gets arguments that no
        client can run."""
        self._scanner.finish(cut_off)
        self._output.finish()
        return self._output.drain()
