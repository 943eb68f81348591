"""What gated-delta and Mamba2 layers share, over chains, trees and several sequences.

Both have a short convolution and then a recurrence, whose state cannot be cut back. So a pass
leaves each cache as it was, until rows are kept. The arrays are named in `kernels/gated_delta.py`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import mlx.core as mx

from ..kernels.forest import Forest, Paths
from ..kernels.gated_delta import DeltaKernels, DeltaShapes
from .rows import PackedCache


@dataclass
class RecurrentBlock:
    """What such a layer gets as one sequence's cache. Both arrays are None before any token."""

    forest: Forest
    earlier_inputs: mx.array | None  # [1, taps - 1, channels]
    state: mx.array | None  # [1, heads, width, key width]
    # A pass leaves one of these two. Neither holds another sequence's state, which would then stay
    # in memory for as long as this block is open.
    stepped: list[mx.array] | None = None  # the cache after a plain step
    follow: Callable[[list[Any], Paths], Any] = field(init=False)  # `path_delta` on its rows

    def make_mask(self, _: int) -> None:
        """No row is padding."""


def scan_forests(
    scan: Callable[..., mx.array], cache: RecurrentBlock | PackedCache, *by_row: mx.array
) -> mx.array:
    """The answers of all rows. `scan` gets each forest's blocks, and its share of each array."""
    if isinstance(cache, RecurrentBlock):
        return scan([cache], *by_row)
    forests = cache.layout.by_forest(cache.entries, *by_row)
    return mx.concatenate([scan(*each) for each in forests], axis=1)


def earlier_inputs(
    blocks: list[RecurrentBlock], shapes: DeltaShapes, dtype: mx.Dtype
) -> list[mx.array]:
    shape = (1, shapes.taps - 1, shapes.channels)
    return [_or_zeros(block.earlier_inputs, shape, dtype) for block in blocks]


def recur(
    kernels: DeltaKernels,
    shapes: DeltaShapes,
    blocks: list[RecurrentBlock],
    mixed: mx.array,
    g: mx.array,
    beta: mx.array,
    joined: mx.array,
) -> mx.array:
    """The answers of one forest's rows. Each block is left with what `caches_after` needs."""
    forest = blocks[0].forest
    states = [_or_zeros(block.state, shapes.state, mx.float32) for block in blocks]
    follow = partial(kernels.path_delta, shapes, mixed, g, beta, joined)
    if forest.is_plain:  # every row will be kept, so each state is read only once
        answers, *caches = follow(states, forest.roots)
        for block, *cache in zip(blocks, *caches, strict=True):
            block.stepped = cache
        return answers
    for block, state in zip(blocks, states, strict=True):
        block.state, block.follow = state, follow
    return kernels.tree_delta(shapes, mixed, g, beta, states, forest)


def caches_after(blocks: Sequence[RecurrentBlock], paths: Paths) -> list[list[mx.array]]:
    """The layer's cache, `[last inputs, state]`, for some sequences of one forest."""
    if stepped := [block.stepped for block in blocks if block.stepped]:
        return stepped
    _, *caches = blocks[0].follow([block.state for block in blocks], paths)
    return list(map(list, zip(*caches, strict=True)))


def _or_zeros(x: mx.array | None, shape: tuple[int, ...], dtype: mx.Dtype) -> mx.array:
    return mx.zeros(shape, dtype) if x is None else x
