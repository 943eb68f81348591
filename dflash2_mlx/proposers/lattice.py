"""The two ways to read a lattice: as one walk on the device, or as probabilities on the host."""

from collections.abc import Sequence
from dataclasses import dataclass

import mlx.core as mx
import numpy as np

from ..drafter.lattice import Draw, Lattice, split_rows
from ..kernels.choice import Kernels
from ..sampling.acceptance import Rule
from ..target.block import Block


@dataclass(frozen=True)
class HostLattice:
    candidates: list[list[int]]  # [depth][k]
    probabilities: np.ndarray  # [depth, predecessor, candidate]; each last axis sums to 1
    stem: list[int] | None = None  # as a `Lattice`'s

    @classmethod
    def read(
        cls, candidates: mx.array, probabilities: np.ndarray, stem: mx.array | None = None
    ) -> "HostLattice":
        """From arrays that have been evaluated."""
        on_host = None if stem is None else np.array(stem).tolist()
        return cls(np.array(candidates).tolist(), probabilities, on_host)

    @property
    def best_first_token(self) -> int:
        return self.candidates[0][self.probabilities[0, 0].argmax()]


def draw_by(rule: Rule, position: int) -> Draw | None:
    """How a rule's drafts are sampled, if they are. The first stands at `position`."""
    if not rule.temperature:
        return None
    return Draw(rule.temperature, lambda ids, depth: rule.draft_noise(ids, position + depth))


def walk(starts: Sequence[tuple[int, Lattice]], kernels: Kernels) -> list[Block]:
    """A chain from each anchor through its drawn lattice, in one launch for them all."""
    if not starts:
        return []
    anchors, lattices = zip(*starts, strict=True)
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
    return blocks
