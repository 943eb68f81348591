"""One reply as a person reads it in a terminal, and as a message for the history."""

from .events import Event, Reasoning, Text, assistant_message
from .messages import Message
from .reading.format import ReplyReader


class Transcript:
    def __init__(self, reader: ReplyReader) -> None:
        self._reader = reader
        self._events: list[Event] = []
        self._is_reasoning = self._has_ended = False

    def add(self, token: int, finish_reason: str | None) -> str:
        """Takes the next token, and gives the text to show for it."""
        events = [] if finish_reason == "stop" else self._reader.feed(token)
        if finish_reason:
            self._has_ended = True
            events += self._reader.finish(cut_off=finish_reason == "length")
        self._events += events
        shown = "".join(
            self._tag(isinstance(event, Reasoning)) + event.text
            for event in events
            if isinstance(event, Reasoning | Text)
        )
        return shown + self._tag(False) if finish_reason else shown

    def message(self) -> Message:
        """The reply as a message. One that was stopped early is ended first."""
        held = [] if self._has_ended else self._reader.finish(cut_off=True)
        return assistant_message([*self._events, *held])

    def _tag(self, is_reasoning: bool) -> str:
        if is_reasoning == self._is_reasoning:
            return ""
        self._is_reasoning = is_reasoning
        return "<think>\n" if is_reasoning else "\n</think>\n\n"
