"""A gated-delta layer over a block. It leaves its cache as it was, until rows are kept."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.gated_delta import compute_g, normalize_qk

from ..kernels.choice import choose_keep_rows, choose_tree_delta
from ..kernels.examples import DeltaShapes
from ..kernels.keep_rows import chain_delta
from .tree import Kept, Tree

# mlx-lm fixes this in its layers; no config has it.
_QK_EPSILON = 1e-6


class _Passed(NamedTuple):
    """What a pass leaves for the keeping of its rows."""

    shapes: DeltaShapes
    recorded: tuple[mx.array, ...]  # the arguments of `keep_rows`, but for the path
    last_state: mx.array | None  # after all the rows of a chain


@dataclass
class DeltaBlock:
    """What such a layer gets as its cache. Both arrays are None before the first token."""

    tree: Tree | None  # None for a chain
    earlier_inputs: mx.array | None  # [1, taps - 1, channels]
    state: mx.array | None  # [1, heads, width, key width]
    passed: _Passed | None = None

    def make_mask(self, _: int) -> None:
        """No row is padding."""

    def after(self, kept: Kept) -> list[mx.array]:
        """The layer's cache once those rows have been read."""
        assert self.passed is not None
        shapes, recorded, last_state = self.passed
        if last_state is not None and not kept.dropped:
            *_, inputs, _ = recorded
            return [mx.contiguous(inputs[:, kept.count :]), last_state]
        return choose_keep_rows(shapes)(*recorded, kept.path)


class DeltaMixer:
    """Stands in for mlx-lm's layer, which still takes the single rows."""

    def __init__(self, mixer: Any) -> None:
        self._mixer = mixer

    def __call__(self, x: mx.array, mask: Any, cache: Any) -> mx.array:
        if not isinstance(cache, DeltaBlock):
            return self._mixer(x, mask, cache)
        mixer, (inputs, z, b, a) = self._mixer, self._project(x)
        earlier = cache.earlier_inputs
        if earlier is None:
            earlier = mx.zeros((1, mixer.conv_kernel_size - 1, inputs.shape[2]), inputs.dtype)
        inputs = mx.concatenate([earlier, inputs], 1)
        q, k, v = self._convolve(inputs, cache.tree)
        q, k = normalize_qk(q, k, inv_scale=mixer.head_k_dim**-0.5, eps=_QK_EPSILON)
        v = mx.contiguous(v)  # or MLX would copy it for the pass, and again for the keeping
        g, beta = compute_g(mixer.A_log, a, mixer.dt_bias).squeeze(0), mx.sigmoid(b).squeeze(0)

        (_, key_heads, key_width), (_, heads, width) = k.shape, v.shape
        shapes = DeltaShapes(key_heads, key_width, heads, width, q.dtype, mixer.conv_kernel_size)
        state = mx.zeros(shapes.state) if cache.state is None else cache.state
        last_state = None
        if cache.tree:
            out = choose_tree_delta(shapes)(q, k, v, g, beta, state, cache.tree.parents)
        else:
            out, last_state = chain_delta(q, k, v, g, beta, state)
        cache.passed = _Passed(shapes, (k, v, g, beta, inputs, state), last_state)
        return mixer.out_proj(mixer.norm(out, z.reshape(out.shape)).reshape(1, x.shape[1], -1))

    def _project(self, x: mx.array) -> list[mx.array]:
        """The convolution's input, and the gates of the output, the write and the decay."""
        mixer = self._mixer
        if "in_proj_qkv" in mixer:
            return [mixer[f"in_proj_{name}"](x) for name in ("qkv", "z", "b", "a")]
        # Qwen3-Next interleaves them by head.
        parts = mixer.fix_query_key_value_ordering(mixer.in_proj_qkvz(x), mixer.in_proj_ba(x))
        return [mx.concatenate([part.flatten(2) for part in parts[:3]], -1), *parts[3:]]

    def _convolve(self, inputs: mx.array, tree: Tree | None) -> list[mx.array]:
        """q, k and v, each `[rows, heads, width]`, from the earlier inputs and then the rows'."""
        mixer, taps = self._mixer, self._mixer.conv_kernel_size
        rows = inputs.shape[1] - (taps - 1)
        if tree:  # a batch of windows, each of which gives one row
            inputs = inputs.squeeze(0)[tree.taps(taps)]
        mixed = nn.silu(mixer.conv1d(inputs)).split([mixer.key_dim, 2 * mixer.key_dim], -1)
        widths = mixer.head_k_dim, mixer.head_k_dim, mixer.head_v_dim
        return [part.reshape(rows, -1, width) for part, width in zip(mixed, widths, strict=True)]
