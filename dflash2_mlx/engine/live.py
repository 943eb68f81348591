"""A job while it runs: its sequence, and its entry in the prefix cache."""

import mlx.core as mx
import numpy as np

from ..decoding.sequence import Sequence
from ..kernels.choice import choose_top_k
from ..overlap import common_length
from ..sampling.acceptance import Token, normalised
from .entry import Entry
from .job import Block, Emitted, Job


class LiveJob:
    def __init__(self, job: Job, entry: Entry, fork: int | None, seconds: float) -> None:
        self.job, self.entry = job, entry
        self.seconds = seconds  # of the engine's time that it has had
        # A bare prompt names no point, and is saved whole: for other choices, or a second try.
        entry.named = job.save_points or (len(job.prompt) - 1,)
        self.sequence = Sequence(entry.prefix, job.prompt, job.settings, (*entry.named, fork or 0))

    @property
    def is_done(self) -> bool:
        return self.job.cancelled or self.sequence.finish_reason is not None

    @property
    def points(self) -> int:
        """Saved, or still to be."""
        return len({point.length for point in self.entry.points}.union(self.sequence.to_save) - {0})

    def advance(self, alone: bool) -> Block | None:
        """None while the prompt is being read."""
        sequence = self.sequence
        tokens = sequence.advance(alone)
        if sequence.saved:
            self.entry.add(sequence.saved)
            sequence.saved.clear()
        if not tokens:
            return None
        emitted = _emitted(tokens, self.job.top_logprobs)
        return Block(emitted, sequence.refused, sequence.finish_reason)

    def will_save_for(self, prompt: list[int], beyond: int) -> bool:
        """Whether it is on its way to a point that `prompt` extends, past `beyond` tokens."""
        coming = [length for length in self.sequence.to_save if beyond < length < len(prompt)]
        return bool(coming) and coming[0] <= common_length(self.job.prompt, prompt)


def _emitted(tokens: list[Token], top: int | None) -> list[Emitted]:
    if top is None:
        return [Emitted(token.id, token.row is not None) for token in tokens]
    logprobs = normalised(mx.stack([token.logits for token in tokens]))
    own = mx.take_along_axis(logprobs, mx.array([[token.id] for token in tokens]), axis=1)
    count = min(max(top, 1), logprobs.shape[1])
    values, ids = choose_top_k(logprobs.shape[1], count)(logprobs, count)
    mx.eval(own, values, ids)
    emitted = []
    rows = (np.array(each).tolist() for each in (own, ids, values))
    for token, (logprob,), *best in zip(tokens, *rows, strict=True):
        possible = tuple(pair for pair in zip(*best, strict=True) if pair[1] > -mx.inf)
        emitted.append(Emitted(token.id, token.row is not None, logprob, possible[:top]))
    return emitted
