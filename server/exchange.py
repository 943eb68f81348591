"""One request's jobs, and the hand-over from the engine's thread to the event loop."""

import asyncio
from contextlib import suppress
from functools import partial
from time import perf_counter

from dflash2_mlx.engine.job import Decoded, Failed, Started, Stopping, Update
from dflash2_mlx.engine.loop import Engine

from . import limits
from .choice import Choice, Piece
from .usage import Totals, counts, timings


class Exchange:
    """One request's traffic with the engine.

    The engine never waits for a client: pieces pile up here, at most a reply's worth.
    """

    def __init__(self, engine: Engine, choices: list[Choice], n: int) -> None:
        self.choices = choices
        for choice in choices:
            choice.job.listener = partial(self._listen, choice)
        self._engine, self._n, self._unfinished = engine, n, len(choices)
        self._loop, self._arrived = asyncio.get_running_loop(), asyncio.Event()
        self._pieces: list[Piece] = []
        self._failure: Exception | None = None
        self._submitted_at = perf_counter()
        engine.submit([choice.job for choice in choices])

    @property
    def is_finished(self) -> bool:
        return not self._unfinished

    async def next_pieces(self) -> list[Piece]:
        """Waits for pieces, and gives all that have arrived, or none after a silence. A failure is
        raised once the pieces before it have been taken."""
        if not self._pieces and not self._failure:
            self._arrived.clear()
            with suppress(TimeoutError):
                async with asyncio.timeout(limits.KEEP_ALIVE_SECONDS):
                    await self._arrived.wait()
        pieces, self._pieces = self._pieces, []
        if not pieces and (self._failure or not self._engine.is_running):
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

    def _listen(self, choice: Choice, update: Update) -> None:
        """Takes an update, on the engine's thread, which turns an exception here into `Failed`."""
        match update:
            case Started():
                choice.tally.cached, choice.tally.started_at = update.cached_tokens, perf_counter()
            case Failed():
                self._hand_over([], update.error)
            case Decoded():
                pieces = choice.read(update)
                if choice.finish_reason:
                    choice.job.cancel()  # first, so that its place is free for the next
                if pieces:
                    self._hand_over(pieces, None)

    def _hand_over(self, pieces: list[Piece], failure: Exception | None) -> None:
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._receive, pieces, failure)

    def _receive(self, pieces: list[Piece], failure: Exception | None) -> None:
        self._pieces += pieces
        self._failure = self._failure or failure
        self._arrived.set()
