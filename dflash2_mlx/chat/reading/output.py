"""Where parsers write: it numbers the calls, and ends the reply at a stop string or a last call."""

from collections.abc import Sequence, Set

from ..events import Event, Reasoning, Text, ToolArguments, ToolCall
from .arguments import Arguments
from .schemas import Schema
from .stops import StopFilter


class Output:
    def __init__(
        self,
        tools: dict[str, Schema],
        stop: Sequence[str] = (),
        max_calls: int | None = None,
        strict: Set[str] = frozenset(),
    ) -> None:
        self.tools, self.strict = tools, strict  # the second has the names of the strict tools
        self.calls = 0
        self.stopped = self.is_reasoning = self.has_open_call = self.has_text = False
        self._arguments = Arguments({})  # of the last call
        self.trial: Output | None = None  # has the calls that may yet turn out to be quoted
        self._stops, self._max_calls = StopFilter(stop), max_calls
        self._events: list[Event] = []
        self._gaps: dict[type, str] = {}  # before the next piece of each kind that has begun

    @property
    def stop_string(self) -> str | None:
        return self._stops.matched

    @property
    def has_whole_calls(self) -> bool:
        return self.calls > 0 and not self.has_open_call

    def reasoning(self, text: str) -> None:
        self._add(Reasoning(self._gap(Reasoning) + text))

    def text(self, text: str) -> None:
        if not self.stopped:
            self.has_text |= bool(text.strip())
            self._add(Text(self._stops.feed(self._gap(Text) + text)))
            self.stopped = self.stop_string is not None

    def end_passage(self) -> None:
        """Ends a passage, so that any further reasoning or text starts a paragraph."""
        self._gaps = dict.fromkeys(self._gaps, "\n\n")

    def start_call(self, name: str) -> None:
        self.flush()
        self.stopped |= self.has_open_call  # only the last call may be unfinished
        if not self.stopped:
            self.has_open_call, self._arguments = True, Arguments(self.tools.get(name, {}))
            self._events.append(ToolCall(self.calls, name))
            self.calls += 1

    def arguments(self, text: str) -> None:
        if not self.stopped:
            self._add(ToolArguments(self.calls - 1, self._arguments.feed(text)))

    def end_call(self) -> None:
        """Lets a client run the call, unless its arguments are no whole JSON object."""
        if self.stopped or not self._arguments.is_whole:
            self.abandon_call()
            return
        self._add(ToolArguments(self.calls - 1, "}"))
        self.has_open_call, self.stopped = False, self.calls == self._max_calls

    def abandon_call(self) -> None:
        """Ends the reply with its last call unfinished."""
        self.stopped = True

    def finish(self) -> None:
        """Ends the reply, and spoils an unfinished call so that no client runs it."""
        self.flush()
        if self.has_open_call:
            self._events.append(ToolArguments(self.calls - 1, self._arguments.spoiled_ending()))

    def flush(self) -> None:
        self._add(Text(self._stops.flush()))

    def drain(self) -> list[Event]:
        events, self._events = self._events, []
        return events

    def _gap(self, kind: type) -> str:
        gap, self._gaps[kind] = self._gaps.get(kind, ""), ""
        return gap

    def _add(self, event: Reasoning | Text | ToolArguments) -> None:
        if event.text and not self.stopped:
            self._events.append(event)
