"""The layers of DFlash and DSpark: Qwen3's, in DFlash 2 with a convolution round each sublayer."""

import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx_lm.models import qwen3
from mlx_lm.models.activations import swiglu
from mlx_lm.models.rope_utils import initialize_rope

from ..kernels.choice import Kernels
from .config import DrafterConfig, Rope
from .context import LayerContext
from .lattice import split_rows


@dataclass(frozen=True)
class JoinedBlocks:
    """What all layers share in one pass. Each list has an item for each sequence."""

    lengths: Sequence[int]  # of the blocks, which lie end to end
    depths: mx.array  # [all rows] int32: each row's place in its own block
    new_contexts: list[mx.array]  # [rows, hidden]: the kept rows that come before each block
    positions: list[int]  # of the first of those


class Attention(nn.Module):
    def __init__(self, config: DrafterConfig, index: int) -> None:
        super().__init__()
        self.head_dim = config.head_dim
        self.window = config.windows[index]
        self.causal = config.causal[index]
        query_width = config.num_attention_heads * config.head_dim
        key_width = config.num_key_value_heads * config.head_dim
        self.q_proj = nn.Linear(config.hidden_size, query_width, bias=config.attention_bias)
        self.k_proj = nn.Linear(config.hidden_size, key_width, bias=config.attention_bias)
        self.v_proj = nn.Linear(config.hidden_size, key_width, bias=config.attention_bias)
        self.o_proj = nn.Linear(query_width, config.hidden_size, bias=config.attention_bias)
        self.q_norm = nn.RMSNorm(config.head_dim, eps=config.rms_norm_eps)
        self.k_norm = nn.RMSNorm(config.head_dim, eps=config.rms_norm_eps)
        self.rope = rope_layer(config.rope)
        self.scale = config.head_dim**-0.5 * config.rope.attention_factor**2

    def __call__(
        self, x: mx.array, blocks: JoinedBlocks, caches: Sequence[LayerContext]
    ) -> mx.array:
        """`x` is `[all rows, hidden]`. Each block sees itself and its own sequence's context."""
        # Context and block share their projections, so one pass over the weights serves both.
        pairs = list(zip(blocks.new_contexts, split_rows(x, blocks.lengths), strict=True))
        joined = mx.concatenate([rows for pair in pairs for rows in pair])
        lengths = [len(context) + len(block) for context, block in pairs]
        keys, values = (split_rows(each, lengths, axis=2) for each in self._project(joined))
        queries = split_rows(self.q_norm(self._heads(self.q_proj(x))), blocks.lengths, axis=2)
        mixed = mx.concatenate(
            list(map(self._attend, queries, keys, values, blocks.positions, caches)), axis=2
        )
        return self.o_proj(mixed.swapaxes(1, 2).reshape(len(x), -1))

    def keys_and_values(self, x: mx.array, position: int) -> tuple[mx.array, mx.array]:
        keys, values = self._project(x)
        return self.rope(keys, offset=position), values

    def _project(self, x: mx.array) -> tuple[mx.array, mx.array]:
        return self.k_norm(self._heads(self.k_proj(x))), self._heads(self.v_proj(x))

    def _attend(
        self,
        queries: mx.array,
        keys: mx.array,
        values: mx.array,
        position: int,
        cache: LayerContext,
    ) -> mx.array:
        """For one sequence. The keys start at `position`, and end with the block's."""
        rows = queries.shape[2]
        queries = self.rope(queries, offset=position + keys.shape[2] - rows)
        keys, values = cache.append(self.rope(keys, offset=position), values, block_rows=rows)
        mask = _mask(keys.shape[2] - rows, rows, self.window, self.causal)
        return mx.fast.scaled_dot_product_attention(
            queries, keys, values, scale=self.scale, mask=mask
        )

    def _heads(self, x: mx.array) -> mx.array:
        return x.reshape(1, len(x), -1, self.head_dim).swapaxes(1, 2)


@lru_cache(maxsize=64)
def _mask(context: int, rows: int, window: int | None, causal: bool) -> mx.array | str | None:
    """Which keys each row of a block sees, `[rows, context + rows]`. Past the window it is the same
    in each cycle, so it is cached."""
    if window is None or context + rows <= window:
        return "causal" if causal else None
    key = np.arange(-context, rows)
    distance = np.arange(rows)[:, None] - key
    in_block = distance >= 0 if causal else True
    return mx.array(np.where(key < 0, distance < window, in_block))


def rope_layer(rope: Rope) -> Callable[..., mx.array]:
    """RoPE without its `attention_factor`, which attention folds into its scale."""
    if rope.kind == "yarn" and not rope.truncate:  # mlx-lm has no such option
        options = {"dims": rope.dims, "traditional": False, "base": None, "scale": 1.0}
        return partial(mx.fast.rope, **options, freqs=_untruncated_yarn(rope))  # type: ignore[arg-type]
    scaling = {
        "type": rope.kind,
        "factor": rope.factor,
        "original_max_position_embeddings": rope.original_length,
        "mscale": 0,
        **dict.fromkeys(["beta_fast", "high_freq_factor"], rope.fast),
        **dict.fromkeys(["beta_slow", "low_freq_factor"], rope.slow),
    }
    return initialize_rope(rope.dims, rope.theta, False, scaling)


def _untruncated_yarn(rope: Rope) -> mx.array:
    """Positions per radian for each pair of channels. The share that is stretched rises in a line,
    from the pair with `fast` turns to that with `slow` ones."""
    first, last = (
        rope.dims / 2 * math.log(rope.original_length / (2 * math.pi * turns), rope.theta)
        for turns in (rope.fast, rope.slow)
    )
    first, last, pairs = max(first, 0), min(last, rope.dims - 1), np.arange(rope.dims // 2)
    stretched = np.clip((pairs - first) / max(last - first, 1e-3), 0, 1)
    periods = rope.theta ** (2 * pairs / rope.dims) / (1 - stretched + stretched / rope.factor)
    return mx.array(periods.astype(np.float32))


class MLP(qwen3.MLP):
    """Qwen3's MLP, with the gate and up projections as one product where that is the same."""

    def fuse(self) -> None:
        """Joins the gate and up projections, whose parameters become views of the joined one."""
        gate, up = self.gate_proj, self.up_proj
        if _layout(gate) != _layout(up):
            return
        joined = copy.copy(gate)
        for name in joined:
            joined[name] = mx.concatenate([gate[name], up[name]])
            gate[name], up[name] = mx.split(joined[name], 2)
        mx.eval(gate, up)
        # Outside the module's tree, as they are no further parameters.
        vars(self).update(_joined=joined, _halves=self._gate_and_up())

    def __call__(self, x: mx.array) -> mx.array:
        # Once a parameter is replaced, as for a gradient or by an adapter, the parameters count.
        halves = vars(self).get("_halves", ())
        if list(map(id, halves)) != list(map(id, self._gate_and_up())):
            return super().__call__(x)
        return self.down_proj(swiglu(*mx.split(self._joined(x), 2, axis=-1)))

    def _gate_and_up(self) -> list[mx.array]:
        return [*self.gate_proj.values(), *self.up_proj.values()]


def _layout(linear: nn.Module) -> dict[str, tuple]:
    """A layer's shapes and types, which are equal for two of one size if quantized alike."""
    return {name: (array.shape, array.dtype) for name, array in linear.items()}


class DynamicConvolution(nn.Module):
    def __init__(self, config: DrafterConfig) -> None:
        super().__init__()
        taps, groups = config.conv_kernel_size, config.hidden_size // config.conv_group_size
        self.base_kernel = mx.zeros((2, taps, config.hidden_size))  # [side, tap, channel]
        self.kernel_projection = nn.Linear(config.hidden_size, 2 * taps * groups, bias=False)

    def __call__(
        self,
        sublayer: Callable[[mx.array], mx.array],
        x: mx.array,
        residual: mx.array,
        depths: mx.array,
        kernels: Kernels,
    ) -> mx.array:
        """`residual + conv(1, sublayer(conv(0, x)))`"""
        dynamic = self.kernel_projection(x)
        inner = sublayer(kernels.convolve(x, dynamic, self.base_kernel, depths))
        return kernels.convolve(inner, dynamic, self.base_kernel, depths, residual)


def _plain_residual(
    sublayer: Callable[[mx.array], mx.array], x: mx.array, residual: mx.array, *_: object
) -> mx.array:
    return residual + sublayer(x)


class Layer(nn.Module):
    def __init__(self, config: DrafterConfig, index: int) -> None:
        super().__init__()
        self.input_layernorm = nn.RMSNorm(config.hidden_size, eps=config.rms_norm_eps)
        self.self_attn = Attention(config, index)
        self.post_attention_layernorm = nn.RMSNorm(config.hidden_size, eps=config.rms_norm_eps)
        self.mlp = MLP(config.hidden_size, config.intermediate_size)
        self.attention_conv, self.mlp_conv = (
            DynamicConvolution(config) if config.conv_kernel_size else _plain_residual
            for _ in range(2)
        )

    def __call__(
        self, x: mx.array, blocks: JoinedBlocks, caches: Sequence[LayerContext], kernels: Kernels
    ) -> mx.array:
        def attend(rows: mx.array) -> mx.array:
            return self.self_attn(rows, blocks, caches)

        x = self.attention_conv(attend, self.input_layernorm(x), x, blocks.depths, kernels)
        return self.mlp_conv(self.mlp, self.post_attention_layernorm(x), x, blocks.depths, kernels)
