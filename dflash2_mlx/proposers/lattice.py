"""A drafter's lattice, as the host reads it."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class HostLattice:
    candidates: list[list[int]]  # [depth][k]
    probabilities: np.ndarray  # [depth, predecessor, candidate]; each last axis sums to 1
