"""Gated-delta layers over chains, trees and several sequences.

Their state cannot be cut back. So a pass leaves each cache as it was, until rows are kept.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import mlx.core as mx
from mlx_lm.models.gated_delta import compute_g
from mlx_lm.models.qwen3_5 import GatedDeltaNet
from mlx_lm.models.qwen3_next import Qwen3NextGatedDeltaNet

from ..kernels.choice import TargetKernels
from ..kernels.forest import Forest, Paths
from ..kernels.gated_delta import DeltaShapes
from .rows import PackedCache

# Gives the layer's caches, `[last inputs, state]`, after some paths of a pass.
_CachesAfter = Callable[[Paths], list[list[mx.array]]]


def is_gated_delta(module: Any) -> bool:
    return isinstance(module, GatedDeltaNet | Qwen3NextGatedDeltaNet)


@dataclass
class DeltaBlock:
    """What such a layer gets as one sequence's cache. Both arrays are None before any token."""

    forest: Forest
    earlier_inputs: mx.array | None  # [1, taps - 1, channels]
    state: mx.array | None  # [1, heads, width, key width]
    caches_after: _CachesAfter = field(init=False)  # left by the pass, for all of the forest

    def make_mask(self, _: int) -> None:
        """No row is padding."""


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

        def follow(paths: Paths) -> tuple[mx.array, list[list[mx.array]]]:
            own = [states[place] for place in paths.by_place]
            answers, *caches = kernels.path_delta(shapes, mixed, g, beta, joined, own, paths)
            return answers, list(map(list, zip(*caches, strict=True)))

        if forest.is_plain:  # every row will be kept, so each state is read only once
            answers, caches = follow(forest.roots)
        else:
            answers, caches = kernels.tree_delta(shapes, mixed, g, beta, states, forest), []

        def caches_after(paths: Paths) -> list[list[mx.array]]:
            return [caches[place] for place in paths.by_place] if caches else follow(paths)[1]

        for block in blocks:
            block.caches_after = caches_after
        return answers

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
