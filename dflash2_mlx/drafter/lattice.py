"""What every drafter gives: a few candidates for each position, and scores for the steps."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import NamedTuple

import mlx.core as mx
import numpy as np

# Starts the device on some arrays while the host builds the rest of a graph. The cycle passes
# `mx.async_eval`. By default nothing is started, so a forward is a pure function of its parameters.
StartDevice = Callable[..., None]


def stay_lazy(*_: object) -> None:
    """The `StartDevice` that starts nothing."""


class Draw(NamedTuple):
    """How one sequence's drafts are sampled: the best of `score / temperature + noise` wins."""

    temperature: float
    # From candidates `[rows, k]`, and the number of drafts before the first of those rows.
    noise: Callable[[mx.array, int], mx.array]


@dataclass(frozen=True)
class Lattice:
    candidates: mx.array  # [drafts, k] token ids
    scores: mx.array  # [drafts, predecessor, candidate], float32
    noise: mx.array | None = None  # [drafts, k], once it has been drawn
    # [drafts]: in each row the one candidate that the next row follows. None if it follows any.
    stem: mx.array | None = None
    temperature: float = 0.0  # 0 if the drafts are greedy

    def drawn(self, draw: Draw | None) -> "Lattice":
        """The lattice with a draw's temperature and noise. Without one, the noise is zero."""
        if draw is None:
            return replace(self, noise=mx.array(np.zeros(self.candidates.shape, np.float32)))
        noise = draw.noise(self.candidates, 0) if self.noise is None else self.noise
        return replace(self, noise=noise, temperature=draw.temperature)

    def without(self, token: int | None) -> "Lattice":
        """The lattice with no chance for any step to `token`, if there is one."""
        if token is None:
            return self
        is_token = (self.candidates == token)[:, None]
        return replace(self, scores=mx.where(is_token, -1e9, self.scores))

    def for_host(self) -> tuple[mx.array | None, ...]:
        """What must be evaluated before `on_host`."""
        return self.candidates, self.scores, self.noise, self.stem

    def on_host(self) -> tuple[mx.array, np.ndarray, mx.array | None]:
        """What the planner reads: the candidates, their probabilities, and any stem.

        These few numbers are worked out on the host, as they would cost a dozen dispatches for
        each sequence.
        """
        # A drafter that overflows must cost speed alone.
        scores = np.array(self.scores, np.float64).clip(-1e9, 1e9)
        scores[np.isnan(scores)] = 0
        if self.temperature and self.noise is not None:
            scores = scores / self.temperature + np.array(self.noise)[:, None]
        weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
        return self.candidates, weights / weights.sum(axis=-1, keepdims=True), self.stem


# From a depth, the sequences that reach it and their previous tokens, to each one's best next
# tokens: their scores in float32, and their ids. Both are `[those sequences, k]`.
Step = Callable[[int, list[int], mx.array], tuple[mx.array, mx.array]]


def draw_chains(
    step: Step,
    anchors: Sequence[int],
    depths: Sequence[int],
    draws: Sequence[Draw | None],
    start_device: StartDevice,
) -> list[Lattice]:
    """Lattices for a drafter that needs each draft to score the next. The host reads none.

    The drafts are each lattice's stem. A sequence without a `Draw` is greedy.
    """
    chains = list(map(_Chain, anchors, draws))
    for depth in range(max(depths)):
        live = [index for index, own in enumerate(depths) if own > depth]
        previous = mx.concatenate([chains[index].last for index in live])
        start_device(previous)  # or the device idles until all steps are built
        scores, candidates = (split_rows(x, [1] * len(live)) for x in step(depth, live, previous))
        for index, own_scores, own_candidates in zip(live, scores, candidates, strict=True):
            chains[index].extend(own_scores, own_candidates)
    return [chain.lattice() for chain in chains]


class _Chain:
    def __init__(self, anchor: int, draw: Draw | None) -> None:
        self.last, self._draw = mx.array([anchor], mx.uint32), draw
        self._rows: list[tuple[mx.array, ...]] = []

    def extend(self, scores: mx.array, candidates: mx.array) -> None:
        """Picks the next draft from a row, `[1, k]`."""
        if self._draw:
            noise = self._draw.noise(candidates, len(self._rows))
            slot = mx.argmax(scores / self._draw.temperature + noise, axis=-1)
            self._rows.append((candidates, scores, slot, noise))
        else:
            slot = mx.argmax(scores, axis=-1)
            self._rows.append((candidates, scores, slot))
        self.last = mx.take(candidates, slot)

    def lattice(self) -> Lattice:
        columns = zip(*self._rows, strict=True)
        candidates, scores, stem, *noise = (mx.concatenate(list(each)) for each in columns)
        after_any = mx.repeat(scores[:, None], scores.shape[1], axis=1)
        return Lattice(candidates, after_any, noise[0] if noise else None, stem)


def split_rows(x: mx.array, lengths: Sequence[int], axis: int = 0) -> list[mx.array]:
    """The pieces of those lengths. A single piece adds nothing to the graph."""
    return list(mx.split(x, list(accumulate(lengths[:-1])), axis))
