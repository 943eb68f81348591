"""A request's replies on their way from the engine: pieces of text, counts and times."""

import asyncio
import weakref
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from time import perf_counter
from typing import Literal, NamedTuple

from pydantic import BaseModel

from dflash2_mlx.chat.events import Event
from dflash2_mlx.chat.reading.format import ReplyReader
from dflash2_mlx.engine.job import (
    Decoded,
    Emitted,
    Failed,
    Job,
    Prefilled,
    Started,
    Stopping,
    Update,
)
from dflash2_mlx.engine.loop import Engine

from . import limits

FinishReason = Literal["stop", "length", "tool_calls"]


class Counts(NamedTuple):
    """A request's tokens."""

    prompt: int
    cached: int  # of the prompt's
    prefilled: int  # of the prompt's, cached or read so far
    written: int
    reasoning: int  # of those written
    accepted: int  # drafts
    rejected: int


class Timings(BaseModel):
    queue_seconds: float
    prompt_seconds: float
    generation_seconds: float
    tokens_per_second: float
    acceptance_length: float


class Totals(NamedTuple):
    counts: Counts
    timings: Timings | None  # None before the first token


class Progress(NamedTuple):
    """How far a request's prompt has been read. As in mlx-lm, cached tokens are in neither."""

    done: int
    total: int


class DraftMark(BaseModel):
    from_draft: bool
    tokens_per_second: float
    acceptance_length: float


@dataclass
class Tally:
    prompt: int
    cached: int = 0
    prefilled: int = 0  # of the prompt's tokens, with the cached ones
    tokens: int = 0  # the end token too
    reasoning: int = 0
    accepted: int = 0
    rejected: int = 0
    blocks: int = 0
    drafted_blocks: int = 0
    started_at: float = 0.0
    first_at: float = 0.0
    last_at: float = 0.0

    def count_block(self, block: Decoded, now: float) -> None:
        # The times come first, as another thread takes them to be set once there is a block.
        self.first_at, self.last_at = self.first_at or now, now
        self.prefilled = self.prompt
        self.blocks += 1
        self.drafted_blocks += block.rejected > 0 or any(each.from_draft for each in block.tokens)
        self.rejected += block.rejected

    def count_token(self, token: Emitted) -> None:
        self.tokens += 1
        self.accepted += token.from_draft

    def drafting(self, from_draft: bool) -> DraftMark:
        rate, acceptance = _rates([self])
        return DraftMark(
            from_draft=from_draft, tokens_per_second=rate, acceptance_length=acceptance
        )


def counts(tallies: list[Tally], n: int) -> Counts:
    """Each prompt has `n` tallies in a row, and counts once."""
    prompts = [tallies[start : start + n] for start in range(0, len(tallies), n)]
    return Counts(
        prompt=sum(choices[0].prompt for choices in prompts),
        cached=sum(min(tally.cached for tally in choices) for choices in prompts),
        prefilled=sum(max(tally.prefilled for tally in choices) for choices in prompts),
        written=sum(tally.tokens for tally in tallies),
        reasoning=sum(tally.reasoning for tally in tallies),
        accepted=sum(tally.accepted for tally in tallies),
        rejected=sum(tally.rejected for tally in tallies),
    )


def timings(tallies: list[Tally], submitted_at: float) -> Timings | None:
    """A request's rates and times, or None before its first token."""
    if not (begun := [tally for tally in tallies if tally.blocks]):
        return None
    started_at = min(tally.started_at for tally in begun)
    rate, acceptance = _rates(begun)
    return Timings(
        queue_seconds=round(started_at - submitted_at, 4),
        prompt_seconds=round(min(tally.first_at for tally in begun) - started_at, 4),
        generation_seconds=round(_generation_seconds(begun), 4),
        tokens_per_second=rate,
        acceptance_length=acceptance,
    )


def _rates(tallies: list[Tally]) -> tuple[float, float]:
    """Tokens a second, and a cycle. A first token comes from the prompt's pass, and is left out."""
    tokens = sum(max(tally.tokens - 1, 0) for tally in tallies)
    cycles = sum(tally.blocks - 1 for tally in tallies)
    if not cycles:
        return 0.0, 0.0
    return round(tokens / max(_generation_seconds(tallies), 1e-9), 2), round(tokens / cycles, 3)


def _generation_seconds(tallies: list[Tally]) -> float:
    return max(tally.last_at for tally in tallies) - min(tally.first_at for tally in tallies)


@dataclass(frozen=True)
class Piece:
    choice: int
    events: list[Event]
    scored: list[Emitted]  # the tokens behind the events, if log-probabilities were asked for
    finish_reason: FinishReason | None
    stop_string: str | None  # that ended the reply
    drafting: DraftMark | None


class Choice:
    def __init__(self, index: int, job: Job, reader: ReplyReader, marks_drafts: bool) -> None:
        self.job, self.tally = job, Tally(len(job.prompt.tokens))
        self.finish_reason: FinishReason | None = None
        self._index, self._reader, self._marks_drafts = index, reader, marks_drafts
        self._scored: list[Emitted] = []
        self._held: list[Emitted] = []  # for as long as their text is: it may be a stop string

    def read(self, decoded: Decoded) -> list[Piece]:
        self.tally.count_block(decoded, perf_counter())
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


class Exchange:
    """One request's traffic with the engine.

    The engine never waits for a client: pieces pile up here, at most a reply's worth.
    """

    def __init__(self, engine: Engine, choices: list[Choice], n: int) -> None:
        self.choices = choices
        for choice in choices:
            choice.job.listener = partial(self._listen, choice)
        # A client that is slow to read must not keep an unloaded model in memory.
        self._engine, self._n, self._unfinished = weakref.ref(engine), n, len(choices)
        self._loop, self._arrived = asyncio.get_running_loop(), asyncio.Event()
        self._pieces: list[Piece] = []
        self._untold: list[Progress] = []
        self._failure: Exception | None = None
        self._submitted_at = perf_counter()
        engine.submit([choice.job for choice in choices])

    @property
    def is_finished(self) -> bool:
        return not self._unfinished

    @property
    def seconds(self) -> float:
        return perf_counter() - self._submitted_at

    async def next_pieces(self, tell: Callable[[Progress], Awaitable[None]]) -> list[Piece]:
        """Waits for pieces, and gives all that have arrived, or none after a silence. A failure is
        raised once the pieces before it have been taken.

        `tell` gets a long prompt's progress meanwhile. That does not end a silence, as some clients
        wait only so long for a real event.
        """
        deadline = self._loop.time() + limits.KEEP_ALIVE_SECONDS
        while True:
            self._arrived.clear()
            while self._untold:
                await tell(self._untold.pop(0))
            if self._pieces or self._failure or not await self._arrives_by(deadline):
                break
        pieces, self._pieces = self._pieces, []
        is_running = (engine := self._engine()) is not None and engine.is_running
        if not pieces and (self._failure or not is_running):
            raise self._failure or Stopping()
        self._unfinished -= sum(piece.finish_reason is not None for piece in pieces)
        return pieces

    def close(self) -> None:
        for choice in self.choices:
            choice.job.cancel()
            choice.job.listener = lambda _: None  # ends a cycle of references to the whole prompt

    def totals(self) -> Totals:
        tallies = [choice.tally for choice in self.choices]
        return Totals(counts(tallies, self._n), timings(tallies, self._submitted_at))

    def progress(self) -> Progress:
        """Of the choices that have started."""
        tallies = [choice.tally for choice in self.choices if choice.tally.started_at]
        done = sum(tally.prefilled - tally.cached for tally in tallies)
        return Progress(done, sum(tally.prompt - tally.cached for tally in tallies))

    async def _arrives_by(self, deadline: float) -> bool:
        with suppress(TimeoutError):
            async with asyncio.timeout_at(deadline):
                return await self._arrived.wait()
        return False

    def _listen(self, choice: Choice, update: Update) -> None:
        """Takes an update, on the engine's thread, which turns an exception here into `Failed`."""
        match update:
            case Started():
                choice.tally.cached = choice.tally.prefilled = update.cached_tokens
                choice.tally.started_at = perf_counter()
                self._hand_over_progress(choice.tally)
            case Prefilled() if update.tokens > choice.tally.prefilled:
                choice.tally.prefilled = update.tokens
                self._hand_over_progress(choice.tally)
            case Failed():
                self._hand_over([], update.error)
            case Decoded():
                pieces = choice.read(update)
                if choice.finish_reason:
                    choice.job.cancel()  # first, so that its place is free for the next
                if pieces:
                    self._hand_over(pieces, None)

    def _hand_over_progress(self, tally: Tally) -> None:
        if tally.prompt - tally.cached > limits.LONG_PROMPT_TOKENS:
            with suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(self._receive_progress, self.progress())

    def _receive_progress(self, progress: Progress) -> None:
        self._untold.append(progress)
        self._arrived.set()

    def _hand_over(self, pieces: list[Piece], failure: Exception | None) -> None:
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._receive, pieces, failure)

    def _receive(self, pieces: list[Piece], failure: Exception | None) -> None:
        self._pieces += pieces
        self._failure = self._failure or failure
        self._arrived.set()
