"""What every drafter gives: a few candidates for each position, and scores for the steps."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import mlx.core as mx

from .packing import split_rows


@dataclass(frozen=True)
class Lattice:
    candidates: mx.array  # [drafts, k] token ids
    scores: mx.array  # [drafts, predecessor, candidate], float32
    noise: mx.array | None = None  # [drafts, k], if it was drawn while the lattice was built
    # [drafts]: in each row the one candidate that the next row follows. None if it follows any.
    stem: mx.array | None = None


class Draw(NamedTuple):
    """How one sequence's drafts are sampled: the best of `score / temperature + noise` wins."""

    temperature: float
    # From candidates `[rows, k]`, and the number of drafts before the first of those rows.
    noise: Callable[[mx.array, int], mx.array]


# From a depth, the sequences that reach it and their previous tokens, to each one's best next
# tokens: their scores in float32, and their ids. Both are `[those sequences, k]`.
Step = Callable[[int, list[int], mx.array], tuple[mx.array, mx.array]]


def draw_chains(
    step: Step, anchors: Sequence[int], depths: Sequence[int], draws: Sequence[Draw | None]
) -> list[Lattice]:
    """Lattices for a drafter that needs each draft to score the next. The host never waits.

    The drafts are each lattice's stem. A sequence without a `Draw` is greedy.
    """
    chains = list(map(_Chain, anchors, draws))
    for depth in range(max(depths)):
        live = [index for index, own in enumerate(depths) if own > depth]
        previous = mx.concatenate([chains[index].last for index in live])
        mx.async_eval(previous)  # or the device idles until all steps are built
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
