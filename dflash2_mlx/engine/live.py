"""A job while it runs: its sequence, and its entry in the prefix cache."""

from collections.abc import Callable
from functools import partial

import mlx.core as mx
import numpy as np

from ..decoding.sequence import Sequence
from ..kernels.choice import best_of_rows
from ..sampling.acceptance import Token, normalised
from .entry import Entry
from .job import Decoded, Emitted, Job, Prefilled


class LiveJob:
    def __init__(self, job: Job, entry: Entry, sequence: Sequence) -> None:
        self.job, self.entry, self.sequence = job, entry, sequence
        self.seconds = 0.0  # of the engine's time that it has had
        self._unreported: Callable[[], Decoded] | None = None

    @property
    def is_done(self) -> bool:
        return self.job.cancelled or self.sequence.finish_reason is not None

    @property
    def points(self) -> int:
        """How many points it has saved, or still must."""
        coming = set(self.entry.named).intersection(self.sequence.to_save)
        return len(coming.union(point.length for point in self.entry.points) - {0})

    @property
    def unread(self) -> int:
        """How many tokens of its prompt are not in its caches yet."""
        return max(self.sequence.prompt_length - len(self.sequence.prefix.tokens), 0)

    def take_chunk(self) -> None:
        """Keeps the points that a chunk has saved, and says how far the prompt has been read."""
        sequence = self.sequence
        self.entry.add(sequence.saved)
        sequence.saved.clear()
        if not self.job.cancelled:
            # The last token is left to the first cycle.
            left = self.unread if sequence.is_reading else 0
            self.job.listener(Prefilled(sequence.prompt_length - left))

    def take(self, tokens: list[Token]) -> None:
        """Takes a cycle's tokens, or raises the sequence's own error.

        Turning them into text would keep the device waiting, so as a rule they are reported during
        the next cycle.
        """
        sequence = self.sequence
        if sequence.error:
            raise sequence.error
        if self.job.cancelled:  # perhaps by a stop string in the report of the cycle before
            sequence.stop_after(sequence.generated - len(tokens))
            return
        if self.job.only_reads:  # its settings allow one token, which is not reported
            self.job.listener(Decoded([], 0, "length"))
            return
        emitted = _start_scoring(tokens, self.job.top_logprobs)
        refused, finish_reason = sequence.refused, sequence.finish_reason
        self._unreported = lambda: Decoded(emitted(), refused, finish_reason)
        if finish_reason or sequence.cycles == 0 or sequence.started_block:
            self.report()

    def report(self) -> None:
        """Tells the listener of the tokens that it has not had yet."""
        decoded, self._unreported = self._unreported, None
        if decoded and not self.job.cancelled:
            self.job.listener(decoded())


def _start_scoring(tokens: list[Token], top: int | None) -> Callable[[], list[Emitted]]:
    """Queues the work for the `top` log-probabilities, if any are wanted, and gives its reader."""
    if top is None:
        emitted = [Emitted(token.id, token.row is not None) for token in tokens]
        return lambda: emitted
    logprobs = normalised(mx.stack([token.logits for token in tokens]))
    own = mx.take_along_axis(logprobs, mx.array([[token.id] for token in tokens]), axis=1)
    count = min(max(top, 1), logprobs.shape[1])
    values, ids = best_of_rows(logprobs, count)
    mx.async_eval(own, ids, values)
    return partial(_scored, tokens, top, own, ids, values)


def _scored(tokens: list[Token], top: int, *arrays: mx.array) -> list[Emitted]:
    emitted, rows = [], (np.array(each).tolist() for each in arrays)
    for token, (logprob,), *best in zip(tokens, *rows, strict=True):
        possible = tuple(pair for pair in zip(*best, strict=True) if pair[1] > -mx.inf)
        emitted.append(Emitted(token.id, token.row is not None, logprob, possible[:top]))
    return emitted
