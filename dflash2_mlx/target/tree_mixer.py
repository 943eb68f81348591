"""A gated-delta layer over a tree. It reads its cache and leaves it as it was."""

from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.gated_delta import compute_g, normalize_qk

from ..kernels.choice import choose_tree_delta
from ..kernels.examples import DeltaShapes
from .tree import Tree

# mlx-lm fixes this in its layers; no config has it.
_QK_EPSILON = 1e-6


class TreeState(NamedTuple):
    """What such a layer gets as its cache. Both arrays are None before the first token."""

    tree: Tree
    earlier_inputs: mx.array | None  # [1, taps - 1, channels]
    state: mx.array | None  # [1, heads, width, key width]

    def make_mask(self, _: int) -> None:
        """No row is padding."""


class TreeMixer:
    def __init__(self, mixer: Any) -> None:
        self._mixer = mixer

    def __call__(self, x: mx.array, mask: None, cache: TreeState) -> mx.array:
        mixer, rows = self._mixer, x.shape[1]
        inputs, z, b, a = self._project(x)
        q, k, v = self._convolve(inputs, cache)
        q, k = normalize_qk(q, k, inv_scale=mixer.head_k_dim**-0.5, eps=_QK_EPSILON)
        g = compute_g(mixer.A_log, a, mixer.dt_bias)

        shapes = DeltaShapes(k.shape[1], k.shape[2], v.shape[1], v.shape[2], q.dtype)
        state = mx.zeros(shapes.state) if cache.state is None else cache.state.squeeze(0)
        gates = g.squeeze(0), mx.sigmoid(b).squeeze(0)
        out = choose_tree_delta(shapes)(q, k, v, *gates, state, cache.tree.parents)
        return mixer.out_proj(mixer.norm(out, z.reshape(out.shape)).reshape(1, rows, -1))

    def _project(self, x: mx.array) -> list[mx.array]:
        """The convolution's input, and the gates of the output, the write and the decay."""
        mixer = self._mixer
        if "in_proj_qkv" in mixer:
            return [mixer[f"in_proj_{name}"](x) for name in ("qkv", "z", "b", "a")]
        # Qwen3-Next interleaves them by head.
        parts = mixer.fix_query_key_value_ordering(mixer.in_proj_qkvz(x), mixer.in_proj_ba(x))
        return [mx.concatenate([part.flatten(2) for part in parts[:3]], -1), *parts[3:]]

    def _convolve(self, inputs: mx.array, cache: TreeState) -> list[mx.array]:
        """q, k and v, each `[rows, heads, width]`."""
        mixer, (_, rows, channels) = self._mixer, inputs.shape
        taps, earlier = mixer.conv_kernel_size, cache.earlier_inputs
        if earlier is None:
            earlier = mx.zeros((1, taps - 1, channels), inputs.dtype)
        # A batch of windows, each of which gives one row.
        windows = mx.concatenate([earlier, inputs], 1).squeeze(0)[cache.tree.taps(taps)]
        mixed = nn.silu(mixer.conv1d(windows)).split([mixer.key_dim, 2 * mixer.key_dim], -1)
        widths = mixer.head_k_dim, mixer.head_k_dim, mixer.head_v_dim
        return [part.reshape(rows, -1, width) for part, width in zip(mixed, widths, strict=True)]
