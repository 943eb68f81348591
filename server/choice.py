"""One of a request's replies. The engine's thread reads its tokens into pieces, here."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import groupby
from time import perf_counter
from typing import Literal

from dflash2_mlx.chat.events import Event
from dflash2_mlx.chat.reading.format import ReplyReader
from dflash2_mlx.engine.job import Decoded, Emitted, Job

from .usage import Drafting, Tally

FinishReason = Literal["stop", "length", "tool_calls"]


@dataclass(frozen=True)
class Piece:
    choice: int
    events: list[Event]
    scored: list[Emitted]  # the tokens behind the events, if log-probabilities were asked for
    finish_reason: FinishReason | None
    stop_string: str | None  # that ended the reply
    drafting: Drafting | None


class Choice:
    def __init__(self, index: int, job: Job, reader: ReplyReader, marks_drafts: bool) -> None:
        self.job, self.tally = job, Tally(len(job.prompt.tokens))
        self.finish_reason: FinishReason | None = None
        self._index, self._reader, self._marks_drafts = index, reader, marks_drafts
        self._scored: list[Emitted] = []
        self._held: list[Emitted] = []  # for as long as their text is: it may be a stop string

    def read(self, decoded: Decoded) -> list[Piece]:
        self.tally.count_block(decoded.rejected, perf_counter())
        ends = decoded.finish_reason == "stop"
        tokens = decoded.tokens[:-1] if ends else decoded.tokens
        pieces = []
        for from_draft, run in groupby(tokens, lambda each: self._marks_drafts and each.from_draft):
            if events := self._feed(run):
                pieces.append(self._piece(events, from_draft))
        if ends and not self._reader.stopped:
            self.tally.count_token(decoded.tokens[-1])
        if decoded.finish_reason or self._reader.stopped:
            pieces.append(self._finish(decoded.finish_reason == "length"))
        return pieces

    def _feed(self, tokens: Iterable[Emitted]) -> list[Event]:
        events: list[Event] = []
        for token in tokens:
            if self._reader.stopped:
                break
            self.tally.count_token(token)
            if token.logprob is not None:
                self._held.append(token)
            if fresh := self._reader.feed(token.id):
                events += fresh
                self._release_held()
        return events

    def _release_held(self) -> None:
        self._scored += self._held
        self._held = []

    def _finish(self, at_limit: bool) -> Piece:
        is_cut_off = at_limit and not self._reader.stopped
        events = self._reader.finish(is_cut_off)
        # A call that the model left unfinished ends the turn as any other does. The client then
        # fails to run it and tells the model, where at a limit it would give up.
        if is_cut_off:
            self.finish_reason = "length"
        else:
            self.finish_reason = "tool_calls" if self._reader.calls else "stop"
        if not self._reader.stopped:
            self._release_held()
        self.tally.reasoning = self._reader.reasoning_tokens
        return self._piece(events, from_draft=False)

    def _piece(self, events: list[Event], from_draft: bool) -> Piece:
        drafting = self.tally.drafting(from_draft) if self._marks_drafts else None
        scored, self._scored = self._scored, []
        return Piece(
            self._index, events, scored, self.finish_reason, self._reader.stop_string, drafting
        )
