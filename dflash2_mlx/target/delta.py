"""Gated-delta layers over chains, trees and several sequences.

Their state cannot be cut back. So a pass leaves each cache as it was, until rows are kept.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import mlx.core as mx
from mlx_lm.models.gated_delta import compute_g
from mlx_lm.models.qwen3_5 import GatedDeltaNet
from mlx_lm.models.qwen3_next import Qwen3NextGatedDeltaNet

from ..kernels.choice import TargetKernels
from ..kernels.forest import Forest, Paths
from ..kernels.gated_delta import DeltaShapes
from .rows import PackedCache


def is_gated_delta(module: Any) -> bool:
    return isinstance(module, GatedDeltaNet | Qwen3NextGatedDeltaNet)


@dataclass
class DeltaBlock:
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


def caches_after(blocks: Sequence[DeltaBlock], paths: Paths) -> list[list[mx.array]]:
    """The layer's cache, `[last inputs, state]`, for some sequences of one forest."""
    if stepped := [block.stepped for block in blocks if block.stepped]:
        return stepped
    _, *caches = blocks[0].follow([block.state for block in blocks], paths)
    return list(map(list, zip(*caches, strict=True)))


class DeltaLayer:
    """Stands in for mlx-lm's layer, which still takes a lone sequence's plain step."""

    def __init__(self, layer: Any, kernels: TargetKernels) -> None:
        self._layer, self._kernels = layer, kernels

    def __call__(self, x: mx.array, mask: Any, cache: Any) -> mx.array:
        """`x` is `[1, all rows, hidden]`."""
        layer = self._layer
        if not isinstance(cache, DeltaBlock | PackedCache):
            return layer(x, mask, cache)
        inputs, z, b, a = self._project(x)
        by_row = inputs, compute_g(layer.A_log, a, layer.dt_bias), mx.sigmoid(b)
        if isinstance(cache, PackedCache):
            forests = cache.layout.by_forest(cache.entries, *by_row)
            out = mx.concatenate([self._scan(*each) for each in forests], axis=1)
        else:
            out = self._scan([cache], *by_row)
        return layer.out_proj(layer.norm(out, z.reshape(out.shape)).reshape(1, x.shape[1], -1))

    def _scan(
        self, blocks: list[DeltaBlock], inputs: mx.array, g: mx.array, beta: mx.array
    ) -> mx.array:
        """The convolution and the recurrence over one forest: `[1, rows, heads, width]`."""
        layer, forest = self._layer, blocks[0].forest
        shapes = DeltaShapes(
            *(layer.num_k_heads, layer.head_k_dim, layer.num_v_heads, layer.head_v_dim),
            dtype=mx.result_type(inputs, layer.conv1d.weight),
            taps=layer.conv_kernel_size,
        )
        kernels, no_inputs = self._kernels.delta(shapes), (1, shapes.taps - 1, shapes.channels)
        earlier = [_or_zeros(block.earlier_inputs, no_inputs, inputs.dtype) for block in blocks]
        states = [_or_zeros(block.state, shapes.state, mx.float32) for block in blocks]
        mixed, joined = kernels.delta_inputs(
            shapes, inputs, earlier, layer.conv1d.weight, layer.head_k_dim**-0.5, forest
        )
        follow = partial(kernels.path_delta, shapes, mixed, g, beta, joined)
        if forest.is_plain:  # every row will be kept, so each state is read only once
            answers, *caches = follow(states, forest.roots)
            for block, *cache in zip(blocks, *caches, strict=True):
                block.stepped = cache
            return answers
        for block, state in zip(blocks, states, strict=True):
            block.state, block.follow = state, follow
        return kernels.tree_delta(shapes, mixed, g, beta, states, forest)

    def _project(self, x: mx.array) -> list[mx.array]:
        """The convolution's input, and the gates of the output, the write and the decay."""
        layer = self._layer
        if "in_proj_qkv" in layer:
            return [layer[f"in_proj_{name}"](x) for name in ("qkv", "z", "b", "a")]
        # Qwen3-Next interleaves them by head.
        parts = layer.fix_query_key_value_ordering(layer.in_proj_qkvz(x), layer.in_proj_ba(x))
        return [mx.concatenate([part.flatten(2) for part in parts[:3]], -1), *parts[3:]]


def _or_zeros(x: mx.array | None, shape: tuple[int, ...], dtype: mx.Dtype) -> mx.array:
    return mx.zeros(shape, dtype) if x is None else x
