"""Where parsers write. It numbers the calls, lets a client run only a whole one, and ends the reply
at a stop string or a last call."""

import json
from collections.abc import Sequence, Set

from ..events import Event, Reasoning, Text, ToolArguments, ToolCall
from ..grammars.schemas import Schema, declared_parameters, parameter_kinds
from .values import JsonPrefix

WRITTEN_KEY = "INVALID_JSON"  # has the text of spoiled arguments. The name is Anthropic's


class Arguments:
    """Passes on one call's arguments so that a client can run them only once the call is whole.

    What was streamed cannot be taken back, and many clients complete partial JSON by themselves. So
    the last brace waits for the call's end, and a call that has none is spoiled for both kinds of
    parser: the brace never comes, and each parameter comes again with a value of the wrong type.
    """

    def __init__(self, schema: Schema) -> None:
        self._schema = schema
        self._json = JsonPrefix(starts="{")
        self._written: list[str] = []
        self._sent: list[str] = []

    @property
    def is_whole(self) -> bool:
        return self._json.is_whole

    def feed(self, text: str) -> str:
        """Takes more text, and gives what may be sent: valid JSON, short of the last brace."""
        self._written.append(text)
        good = self._json.feed(text)
        if not self._json.closing:
            good = good.removesuffix("}")
        if not self._sent:
            good = good.lstrip()
        if good:
            self._sent.append(good)
        return good

    def spoiled_ending(self) -> str:
        """The text that ends an unfinished call. Of a repeated key, parsers keep the last value."""
        closing = self._json.closing.removesuffix("}") if self._sent else "{"
        # Numbers stay text, as Python refuses to convert a very long one.
        given = json.loads("".join(self._sent) + closing + "}", parse_int=str)
        keys = [*given, *declared_parameters(self._schema)]
        wrong: dict[str, object] = {key: self._wrong_value(key) for key in keys}
        members = json.dumps(wrong | {WRITTEN_KEY: "".join(self._written)})[1:-1]
        return f"{closing}, {members}" if given else closing + members

    def _wrong_value(self, key: str) -> object:
        """A container, since validators convert one scalar to another."""
        return [] if "object" in parameter_kinds(self._schema, key) else {}


class StopFilter:
    """Ends a text before its first stop string, without ever showing a part of one."""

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
