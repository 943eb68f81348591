"""The two ways to read a lattice: as one walk on the device, or as probabilities on the host."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from ..drafter.packing import split_rows
from ..drafter.selector import Lattice
from ..kernels.choice import Kernels
from ..sampling.acceptance import Match
from ..target.block import Block


@dataclass(frozen=True)
class HostLattice:
    candidates: list[list[int]]  # [depth][k]
    probabilities: np.ndarray  # [depth, predecessor, candidate]; each last axis sums to 1

    @classmethod
    def read(cls, candidates: mx.array, probabilities: mx.array) -> "HostLattice":
        """From arrays that have been evaluated."""
        return cls(np.array(candidates).tolist(), np.array(probabilities))

    @property
    def best_first_token(self) -> int:
        return self.candidates[0][self.probabilities[0, 0].argmax()]


class NoisyLattice(NamedTuple):
    """A lattice with the temperature and the noise of its sequence's sampling."""

    candidates: mx.array  # [depth, k]
    scores: mx.array  # [depth, predecessor, candidate]
    noise: mx.array  # [depth, k]; zero if the drafts are greedy
    temperature: float  # 0 if they are

    @classmethod
    def of(cls, lattice: Lattice, rule: Match | None, position: int) -> "NoisyLattice":
        """Adds the rule's temperature and noise to a lattice.

        Without a rule the drafts are greedy. The first row stands at `position`.
        """
        candidates, scores = lattice.candidates, lattice.scores
        if rule and rule.temperature:
            return cls(candidates, scores, rule.draft_noise(candidates, position), rule.temperature)
        return cls(candidates, scores, mx.array(np.zeros(candidates.shape, np.float32)), 0.0)

    def probabilities(self) -> mx.array:
        """`[depth, predecessor, candidate]`, float32; each last axis sums to 1."""
        # A drafter that overflows must cost speed alone.
        scores = mx.clip(mx.nan_to_num(self.scores.astype(mx.float32)), -1e9, 1e9)
        if self.temperature:
            scores = scores / self.temperature + self.noise[:, None]
        return mx.softmax(scores, axis=-1)


def without(lattice: Lattice, token: int) -> Lattice:
    """The lattice, with no chance for any step to `token`."""
    is_token = (lattice.candidates == token)[:, None]
    return Lattice(lattice.candidates, mx.where(is_token, -1e9, lattice.scores))


def walk(lattices: Sequence[NoisyLattice], anchors: Sequence[int], kernels: Kernels) -> list[Block]:
    """A chain through each lattice, in one launch that runs while the host builds the next pass."""
    depths = [len(each.candidates) for each in lattices]
    temperatures = np.repeat([each.temperature or 1.0 for each in lattices], depths)
    paths, qs = kernels.walk(
        mx.concatenate([each.scores for each in lattices]),
        mx.concatenate([each.candidates for each in lattices]),
        mx.concatenate([each.noise for each in lattices]),
        mx.array(temperatures.astype(np.float32)),
    )
    blocks = list(map(Block, anchors, split_rows(paths, depths)))
    for block, lattice, q in zip(blocks, lattices, split_rows(qs, depths), strict=True):
        block.candidates, block.q = lattice.candidates, q if lattice.temperature else None
    mx.async_eval([block.drafts for block in blocks])
    return blocks
