"""A reply as a row of passages: reasoning, text and calls, each opened, filled and closed.

The Responses API calls them items, and the Messages API blocks. A whole reply goes through the
same steps as a streamed one, so the two agree.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from itertools import groupby
from typing import Literal

from pydantic_core import from_json

from dflash2_mlx.chat.events import Event, Reasoning, Text, ToolCall
from dflash2_mlx.chat.reading.output import WRITTEN_KEY

from ..ask import Object
from ..reply import Piece, Totals
from .dialect import EVENT_STREAM

PassageKind = Literal["reasoning", "text", "call"]


@dataclass
class Passage:
    index: int
    kind: PassageKind
    name: str = ""  # of a call's function
    parts: list[str] = field(default_factory=list)  # of its text, or of a call's arguments
    is_cut_off: bool = False

    @property
    def text(self) -> str:
        return "".join(self.parts)

    @property
    def arguments(self) -> Object:
        """A call's, as an object. An unfinished one gets what Anthropic's SDK makes of a stream."""
        try:
            value = from_json(self.text or "{}", allow_inf_nan=False, allow_partial=True)
        except ValueError:
            value = None
        return value if isinstance(value, dict) else {WRITTEN_KEY: self.text}


class PassageReplies(ABC):
    """Follows a reply of one choice. The abstract methods give the events of each step."""

    stream_type = EVENT_STREAM

    def __init__(self) -> None:
        self._passages: list[Passage] = []
        self._finish: Piece | None = None

    @abstractmethod
    def _opened(self, passage: Passage) -> str: ...

    @abstractmethod
    def _added(self, passage: Passage, text: str) -> str: ...

    @abstractmethod
    def _closed(self, passage: Passage) -> str: ...

    @abstractmethod
    def _body(self, totals: Totals) -> str: ...

    def whole(self, choices: list[Piece], totals: Totals) -> str:
        self.events(choices[0])
        return self._body(totals)

    def events(self, piece: Piece) -> str:
        written = []
        for (kind, _), group in groupby(piece.events, _passage_of):
            run = list(group)
            if isinstance(run[0], ToolCall):
                written.append(self._begin(kind, run[0].name))
            elif not self._passages or self._passages[-1].kind != kind:
                written.append(self._begin(kind))
            if text := "".join(event.text for event in run if not isinstance(event, ToolCall)):
                self._passages[-1].parts.append(text)
                written.append(self._added(self._passages[-1], text))
        if piece.finish_reason:
            self._finish = piece
            for last in self._passages[-1:]:
                last.is_cut_off = piece.finish_reason == "length"
                written.append(self._closed(last))
        return "".join(written)

    def _begin(self, kind: PassageKind, name: str = "") -> str:
        closed = "".join(map(self._closed, self._passages[-1:]))
        self._passages.append(Passage(len(self._passages), kind, name))
        return closed + self._opened(self._passages[-1])


def rejoined(texts: list[str]) -> str:
    """Passages of one kind that a client sends back, as the paragraphs that the model wrote.

    A later passage of ours already starts with its blank line.
    """
    return "\n\n".join(text.removeprefix("\n\n") for text in texts if text)


def _passage_of(event: Event) -> tuple[PassageKind, int]:
    match event:
        case Reasoning():
            return "reasoning", 0
        case Text():
            return "text", 0
    return "call", event.index
