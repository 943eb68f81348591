"""The layers of DFlash and DSpark: Qwen3's, in DFlash 2 with a convolution round each sublayer."""

import copy
import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import count, islice
from typing import Any, Protocol

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx_lm.models import qwen3
from mlx_lm.models.activations import swiglu
from mlx_lm.models.rope_utils import initialize_rope

from ..kernels.choice import Kernels
from ..kernels.forest import Forest, built_once, chain_of, in_forests
from ..kernels.row_rope import RowRope
from ..kernels.sight import Sight
from ..kernels.tree_attention import Way, apart, joined_by_rows, one_call
from .config import DrafterConfig, Rope
from .context import LayerContext
from .lattice import split_rows

RowWise = Callable[[mx.array], mx.array]


class Blocks(Protocol):
    """The blocks of one pass, which lie end to end, and how they see their contexts."""

    lengths: Sequence[int]
    depths: mx.array  # [all rows] int32: each row's place in its own block
    query_positions: mx.array  # [all rows]
    key_positions: mx.array  # of the rows that `with_new_context` gives

    def with_new_context(self, x: mx.array, as_context: RowWise) -> mx.array:
        """The rows that a layer makes keys and values of. It sees a context `as_context`."""

    def attend(
        self, layer: "Attention", queries: mx.array, keys: mx.array, values: mx.array, context: Any
    ) -> mx.array:
        """`[1, heads, all rows, width]`. `context` is what that layer has of the earlier rows."""


class JoinedBlocks:
    """One block for each of several sequences, which sees itself and that sequence's context."""

    def __init__(
        self,
        lengths: Sequence[int],
        new_context: mx.array,
        new_rows: Sequence[int],
        positions: Sequence[int],
        attend: Way,
    ) -> None:
        """`new_context` is `[rows, hidden]`: for each sequence, the `new_rows` kept rows that come
        before its block. The first of them stands at its item of `positions`."""
        self.lengths, self._new_context, self._attend = lengths, new_context, attend
        self._new_keys = [kept + length for kept, length in zip(new_rows, lengths, strict=True)]
        self.depths = mx.array([depth for length in lengths for depth in range(length)], mx.int32)

        order: list[int] = []
        key_positions: list[int] = []
        query_positions: list[int] = []
        kept_rows, block_rows = count(), count(len(new_context))
        for position, kept, length in zip(positions, new_rows, lengths, strict=True):
            order += [*islice(kept_rows, kept), *islice(block_rows, length)]
            key_positions += range(position, position + kept + length)
            query_positions += key_positions[-length:]
        # From the new context followed by the blocks, to each sequence's rows side by side.
        self._order = mx.array(order, mx.uint32)
        self.key_positions, self.query_positions = map(mx.array, (key_positions, query_positions))

    def with_new_context(self, x: mx.array, as_context: RowWise) -> mx.array:
        # Context and block share their projections, so one pass over the weights serves both.
        return mx.concatenate([as_context(self._new_context), x])[self._order]

    def attend(
        self,
        layer: "Attention",
        queries: mx.array,
        keys: mx.array,
        values: mx.array,
        context: Sequence[LayerContext],
    ) -> mx.array:
        new = (split_rows(each, self._new_keys, axis=2) for each in (keys, values))
        stored = list(map(LayerContext.append, context, *new, self.lengths))
        sights = self._sights(
            tuple(own.keys.shape[2] for own in stored), layer.window, layer.causal
        )
        shares = split_rows(queries, [sight.forest.starts[-1] for sight in sights], axis=2)
        each = zip(shares, in_forests(stored), sights, strict=True)
        attend = self._attend if layer.sinks is None else _with_sinks(layer.sinks)
        return joined_by_rows([attend(q, own, layer.scale, sight) for q, own, sight in each])

    @built_once
    def _sights(self, keys: tuple[int, ...], window: int | None, causal: bool) -> list[Sight]:
        """One for each forest, in a layer in which each sequence has that many keys."""
        return [
            Sight(
                Forest(list(map(chain_of, lengths))),
                [total - rows for total, rows in zip(totals, lengths, strict=True)],
                window,
                sees_whole_block=not causal,
            )
            for totals, lengths in zip(in_forests(keys), in_forests(self.lengths), strict=True)
        ]


def _with_sinks(sinks: mx.array) -> Way:
    """MLX's attention for each sequence by itself, since our own ways have no sinks."""
    return partial(apart, lambda _: partial(one_call, sinks=sinks))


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
        if config.attention_sinks:
            self.attention_sink_bias = mx.zeros(config.num_attention_heads)
        if config.gates_heads:
            self.g_proj = nn.Linear(config.hidden_size, config.num_attention_heads, bias=False)
        self.value_scale = config.attention_value_scale
        self.rope = rope_layer(config.rope)
        self.rotated, self.rope_factor = config.rope.dims, config.rope.attention_factor
        self.scale = config.head_dim**-0.5 * self.rope_factor**2

    @property
    def sinks(self) -> mx.array | None:
        return self.get("attention_sink_bias")

    def __call__(self, x: mx.array, keyed: mx.array, blocks: Blocks, context: Any) -> mx.array:
        """`x` is `[all rows, hidden]`, and `keyed` is that with the new context."""
        rotate = RowRope(self.rope)
        keys, values = self._project(keyed)
        keys = rotate(keys, blocks.key_positions)
        queries = rotate(self.q_norm(self._heads(self.q_proj(x))), blocks.query_positions)
        if self.rotated < self.head_dim and self.rope_factor != 1:
            # The scale has that factor for all channels, so those that do not rotate give it back.
            rotated, still = mx.split(queries, [self.rotated], axis=-1)
            queries = mx.concatenate([rotated, still / self.rope_factor**2], axis=-1)
        mixed = blocks.attend(self, queries, keys, values, context).swapaxes(1, 2)
        if "g_proj" in self:
            gates = nn.softplus(self.g_proj(x).astype(mx.float32))
            mixed = mixed * gates.astype(mixed.dtype)[..., None]
        if self.value_scale != 1:  # the same as on the values, which are many more
            mixed = mixed * self.value_scale
        return self.o_proj(mixed.reshape(len(x), -1))

    def keys_and_values(self, x: mx.array, position: int) -> tuple[mx.array, mx.array]:
        keys, values = self._project(x)
        return self.rope(keys, offset=position), values

    def _project(self, x: mx.array) -> tuple[mx.array, mx.array]:
        return self.k_norm(self._heads(self.k_proj(x))), self._heads(self.v_proj(x))

    def _heads(self, x: mx.array) -> mx.array:
        return x.reshape(1, len(x), -1, self.head_dim).swapaxes(1, 2)


def rope_layer(rope: Rope) -> Callable[..., mx.array]:
    """RoPE without its `attention_factor`, which attention folds into its scale."""
    if rope.kind == "yarn" and not rope.truncate:  # mlx-lm has no such option
        options = {"dims": rope.dims, "traditional": rope.interleaved, "base": None, "scale": 1.0}
        return partial(mx.fast.rope, **options, freqs=_untruncated_yarn(rope))  # type: ignore[arg-type]
    scaling = {
        "type": rope.kind,
        "factor": rope.factor,
        "original_max_position_embeddings": rope.original_length,
        "mscale": 0,
        **dict.fromkeys(["beta_fast", "high_freq_factor"], rope.fast),
        **dict.fromkeys(["beta_slow", "low_freq_factor"], rope.slow),
    }
    return initialize_rope(rope.dims, rope.theta, rope.interleaved, scaling)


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
        self.norms_context = config.norms_context
        self.self_attn = Attention(config, index)
        self.post_attention_layernorm = nn.RMSNorm(config.hidden_size, eps=config.rms_norm_eps)
        self.mlp = MLP(config.hidden_size, config.intermediate_size)
        self.attention_conv, self.mlp_conv = (
            DynamicConvolution(config) if config.conv_kernel_size else _plain_residual
            for _ in range(2)
        )

    def __call__(self, x: mx.array, blocks: Blocks, context: Any, kernels: Kernels) -> mx.array:
        def attend(rows: mx.array) -> mx.array:
            keyed = blocks.with_new_context(rows, self.as_context)
            return self.self_attn(rows, keyed, blocks, context)

        x = self.attention_conv(attend, self.input_layernorm(x), x, blocks.depths, kernels)
        return self.mlp_conv(self.mlp, self.post_attention_layernorm(x), x, blocks.depths, kernels)

    def as_context(self, projected: mx.array) -> mx.array:
        """What this layer makes a context's keys and values of."""
        return self.input_layernorm(projected) if self.norms_context else projected
