"""Gated-delta layers over chains, trees and several sequences."""

from typing import Any

import mlx.core as mx
from mlx_lm.models.gated_delta import compute_g
from mlx_lm.models.qwen3_5 import GatedDeltaNet
from mlx_lm.models.qwen3_next import Qwen3NextGatedDeltaNet

from ..kernels.gated_delta import ChooseDelta, DeltaShapes
from .recurrent import RecurrentBlock, earlier_inputs, recur, scan_forests
from .rows import PackedCache


def is_gated_delta(module: Any) -> bool:
    return isinstance(module, GatedDeltaNet | Qwen3NextGatedDeltaNet)


class DeltaLayer:
    """Stands in for mlx-lm's layer, which still takes a lone sequence's plain step."""

    def __init__(self, layer: Any, choose_kernels: ChooseDelta) -> None:
        self._layer, self._kernels = layer, choose_kernels

    def __call__(self, x: mx.array, mask: Any, cache: Any) -> mx.array:
        """`x` is `[1, all rows, hidden]`."""
        layer = self._layer
        if not isinstance(cache, RecurrentBlock | PackedCache):
            return layer(x, mask, cache)
        inputs, z, b, a = self._project(x)
        by_row = inputs, compute_g(layer.A_log, a, layer.dt_bias), mx.sigmoid(b)
        out = scan_forests(self._scan, cache, *by_row)
        return layer.out_proj(layer.norm(out, z.reshape(out.shape)).reshape(1, x.shape[1], -1))

    def _scan(
        self, blocks: list[RecurrentBlock], inputs: mx.array, g: mx.array, beta: mx.array
    ) -> mx.array:
        """The convolution and the recurrence over one forest: `[1, rows, heads, width]`."""
        layer, forest = self._layer, blocks[0].forest
        shapes = DeltaShapes(
            *(layer.num_k_heads, layer.head_k_dim, layer.num_v_heads, layer.head_v_dim),
            dtype=mx.result_type(inputs, layer.conv1d.weight),
            taps=layer.conv_kernel_size,
        )
        kernels, earlier = self._kernels(shapes), earlier_inputs(blocks, shapes, inputs.dtype)
        mixed, joined = kernels.delta_inputs(
            shapes, inputs, earlier, layer.conv1d.weight, layer.head_k_dim**-0.5, forest
        )
        return recur(kernels, shapes, blocks, mixed, g, beta, joined)

    def _project(self, x: mx.array) -> list[mx.array]:
        """The convolution's input, and the gates of the output, the write and the decay."""
        layer = self._layer
        if "in_proj_qkv" in layer:
            return [layer[f"in_proj_{name}"](x) for name in ("qkv", "z", "b", "a")]
        # Qwen3-Next interleaves them by head.
        parts = layer.fix_query_key_value_ordering(layer.in_proj_qkvz(x), layer.in_proj_ba(x))
        return [mx.concatenate([part.flatten(2) for part in parts[:3]], -1), *parts[3:]]
