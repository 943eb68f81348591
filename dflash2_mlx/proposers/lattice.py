"""The two ways to read a lattice: as one walk on the device, or as probabilities on the host."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from ..drafter.lattice import Draw, Lattice
from ..drafter.packing import split_rows
from ..kernels.choice import Kernels
from ..sampling.acceptance import Match
from ..target.block import Block


@dataclass(frozen=True)
class HostLattice:
    candidates: list[list[int]]  # [depth][k]
    probabilities: np.ndarray  # [depth, predecessor, candidate]; each last axis sums to 1
    stem: list[int] | None = None  # as a `Lattice`'s

    @classmethod
    def read(
        cls, candidates: mx.array, probabilities: mx.array, stem: mx.array | None = None
    ) -> "HostLattice":
        """From arrays that have been evaluated."""
        on_host = None if stem is None else np.array(stem).tolist()
        return cls(np.array(candidates).tolist(), np.array(probabilities), on_host)

    @property
    def best_first_token(self) -> int:
        return self.candidates[0][self.probabilities[0, 0].argmax()]


class NoisyLattice(NamedTuple):
    """A lattice with the temperature and the noise of its sequence's sampling."""

    candidates: mx.array  # [depth, k]
    scores: mx.array  # [depth, predecessor, candidate]
    noise: mx.array  # [depth, k]; zero if the drafts are greedy
    temperature: float  # 0 if they are
    stem: mx.array | None = None

    @classmethod
    def of(cls, lattice: Lattice, draw: Draw | None) -> "NoisyLattice":
        """Adds a draw's temperature and noise to a lattice. Without one, the drafts are greedy."""
        candidates, scores, noise = lattice.candidates, lattice.scores, lattice.noise
        if draw is None:
            noise = mx.array(np.zeros(candidates.shape, np.float32))
        elif noise is None:
            noise = draw.noise(candidates, 0)
        return cls(candidates, scores, noise, draw.temperature if draw else 0.0, lattice.stem)

    def probabilities(self) -> mx.array:
        """`[depth, predecessor, candidate]`, float32; each last axis sums to 1."""
        # A drafter that overflows must cost speed alone.
        scores = mx.clip(mx.nan_to_num(self.scores.astype(mx.float32)), -1e9, 1e9)
        if self.temperature:
            scores = scores / self.temperature + self.noise[:, None]
        return mx.softmax(scores, axis=-1)


def draw_by(rule: Match, position: int) -> Draw | None:
    """How a rule's drafts are sampled, if they are. The first stands at `position`."""
    if not rule.temperature:
        return None
    return Draw(rule.temperature, lambda ids, depth: rule.draft_noise(ids, position + depth))


def without(lattice: Lattice, token: int) -> Lattice:
    """The lattice, with no chance for any step to `token`."""
    is_token = (lattice.candidates == token)[:, None]
    return replace(lattice, scores=mx.where(is_token, -1e9, lattice.scores))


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
