"""Where each sequence's rows lie when the drafter runs for several at once."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import mlx.core as mx


@dataclass(frozen=True)
class PackedBlocks:
    """What all layers share in one pass. Each list has an item for each sequence."""

    lengths: Sequence[int]  # of the blocks, which lie end to end
    depths: mx.array  # [all rows] int32: each row's place in its own block
    new_contexts: list[mx.array]  # [rows, hidden]: the kept rows that come before each block
    positions: list[int]  # of the first of those


def split_rows(x: mx.array, lengths: Sequence[int], axis: int = 0) -> list[mx.array]:
    """The pieces of those lengths. A single piece adds nothing to the graph."""
    return list(mx.split(x, list(accumulate(lengths[:-1])), axis))
