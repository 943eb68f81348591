"""Gated-delta layers over chains, trees and several sequences.

Their state cannot be cut back. So a pass leaves each cache as it was, until rows are kept.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.gated_delta import compute_g, normalize_qk
from mlx_lm.models.qwen3_5 import GatedDeltaNet
from mlx_lm.models.qwen3_next import Qwen3NextGatedDeltaNet

from ..kernels.choice import TargetKernels
from ..kernels.examples import DeltaShapes
from ..kernels.keep_rows import chain_delta
from .rows import Kept, PackedCache, Tree

# mlx-lm fixes this in its layers; no config has it.
_QK_EPSILON = 1e-6


def is_gated_delta(module: Any) -> bool:
    return isinstance(module, GatedDeltaNet | Qwen3NextGatedDeltaNet)


class _Passed(NamedTuple):
    """What a pass leaves for the keeping of its rows."""

    keep_rows: Callable[..., list[mx.array]]
    recorded: tuple[mx.array, ...]  # its arguments, but for the path
    last_state: mx.array | None  # after all the rows of a chain


@dataclass
class DeltaBlock:
    """What such a layer gets as one sequence's cache. Both arrays are None before any token."""

    tree: Tree | None  # None for a chain
    earlier_inputs: mx.array | None  # [1, taps - 1, channels]
    state: mx.array | None  # [1, heads, width, key width]
    passed: _Passed | None = None

    def make_mask(self, _: int) -> None:
        """No row is padding."""

    def after(self, kept: Kept) -> list[mx.array]:
        """The layer's cache once those rows have been read."""
        assert self.passed is not None
        keep_rows, recorded, last_state = self.passed
        if last_state is not None and not kept.dropped:
            *_, inputs, _ = recorded
            return [mx.contiguous(inputs[:, kept.count :]), last_state]
        return keep_rows(*recorded, kept.path)


class DeltaLayer:
    """Stands in for mlx-lm's layer, which still takes a lone sequence's plain step."""

    def __init__(self, layer: Any, kernels: TargetKernels) -> None:
        self._layer, self._kernels = layer, kernels

    def __call__(self, x: mx.array, mask: Any, cache: Any) -> mx.array:
        """`x` is `[1, all rows, hidden]`. What treats each row alone runs once for them all."""
        layer = self._layer
        if not isinstance(cache, DeltaBlock | PackedCache):
            return layer(x, mask, cache)
        inputs, z, b, a = self._project(x)
        by_row = (
            inputs,
            compute_g(layer.A_log, a, layer.dt_bias).squeeze(0),
            mx.sigmoid(b).squeeze(0),
        )
        if isinstance(cache, PackedCache):
            scans = map(self._scan, cache.entries, *map(cache.layout.split, by_row))
            out = mx.concatenate(list(scans), axis=-3)
        else:
            out = self._scan(cache, *by_row)
        return layer.out_proj(layer.norm(out, z.reshape(out.shape)).reshape(1, x.shape[1], -1))

    def _scan(self, block: DeltaBlock, inputs: mx.array, g: mx.array, beta: mx.array) -> mx.array:
        """One sequence's convolution and recurrence: `[1, rows, heads, width]`."""
        layer, earlier = self._layer, block.earlier_inputs
        if earlier is None:
            earlier = mx.zeros((1, layer.conv_kernel_size - 1, inputs.shape[2]), inputs.dtype)
        inputs = mx.concatenate([earlier, inputs], 1)
        q, k, v = self._convolve(inputs, block.tree)
        q, k = normalize_qk(q, k, inv_scale=layer.head_k_dim**-0.5, eps=_QK_EPSILON)
        v = mx.contiguous(v)  # or MLX would copy it for the pass, and again for the keeping

        (_, key_heads, key_width), (_, heads, width) = k.shape, v.shape
        shapes = DeltaShapes(key_heads, key_width, heads, width, q.dtype, layer.conv_kernel_size)
        state = mx.zeros(shapes.state) if block.state is None else block.state
        last_state = None
        if block.tree:
            out = self._kernels.tree_delta(shapes)(q, k, v, g, beta, state, block.tree.parents)[
                None
            ]
        else:
            out, last_state = chain_delta(q, k, v, g, beta, state)
        recorded = k, v, g, beta, inputs, state
        block.passed = _Passed(self._kernels.keep_rows(shapes), recorded, last_state)
        return out

    def _project(self, x: mx.array) -> list[mx.array]:
        """The convolution's input, and the gates of the output, the write and the decay."""
        layer = self._layer
        if "in_proj_qkv" in layer:
            return [layer[f"in_proj_{name}"](x) for name in ("qkv", "z", "b", "a")]
        # Qwen3-Next interleaves them by head.
        parts = layer.fix_query_key_value_ordering(layer.in_proj_qkvz(x), layer.in_proj_ba(x))
        return [mx.concatenate([part.flatten(2) for part in parts[:3]], -1), *parts[3:]]

    def _convolve(self, inputs: mx.array, tree: Tree | None) -> list[mx.array]:
        """q, k and v, each `[rows, heads, width]`, from the earlier inputs and then the rows'."""
        layer, taps = self._layer, self._layer.conv_kernel_size
        rows = inputs.shape[1] - (taps - 1)
        if tree:  # a batch of windows, each of which gives one row
            inputs = inputs.squeeze(0)[tree.taps(taps)]
        mixed = nn.silu(layer.conv1d(inputs)).split([layer.key_dim, 2 * layer.key_dim], -1)
        widths = layer.head_k_dim, layer.head_k_dim, layer.head_v_dim
        return [part.reshape(rows, -1, width) for part, width in zip(mixed, widths, strict=True)]
