"""A block's attention to itself and to the context."""

from functools import lru_cache

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from .config import DrafterConfig
from .context import LayerContext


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
        self.rope = config.rope
        self.scale = config.head_dim**-0.5 * config.rope.attention_factor**2

    def __call__(
        self, block: mx.array, new_context: mx.array, position: int, cache: LayerContext
    ) -> mx.array:
        """`new_context` starts at `position` and `block` follows it; both are `[rows, hidden]`."""
        rows = len(block)
        # Context and block share their projections, so one pass over the weights serves both.
        joined = self.keys_and_values(mx.concatenate([new_context, block]), position)
        keys, values = cache.append(*joined, block_rows=rows)
        queries = self.q_norm(self._heads(self.q_proj(block)))
        queries = self.rope(queries, offset=position + len(new_context))
        mask = _mask(keys.shape[2] - rows, rows, self.window, self.causal)
        mixed = mx.fast.scaled_dot_product_attention(
            queries, keys, values, scale=self.scale, mask=mask
        )
        return self.o_proj(mixed.swapaxes(1, 2).reshape(rows, -1))

    def keys_and_values(self, x: mx.array, position: int) -> tuple[mx.array, mx.array]:
        keys = self.rope(self.k_norm(self._heads(self.k_proj(x))), offset=position)
        return keys, self._heads(self.v_proj(x))

    def _heads(self, x: mx.array) -> mx.array:
        return x.reshape(1, len(x), -1, self.head_dim).swapaxes(1, 2)


@lru_cache(maxsize=16)
def _mask(context: int, rows: int, window: int | None, causal: bool) -> mx.array | str | None:
    """`[rows, context + rows]`. Past the window it is the same each cycle: no work for the GPU."""
    if window is None or context + rows <= window:
        return "causal" if causal else None
    key = np.arange(-context, rows)
    distance = np.arange(rows)[:, None] - key
    in_block = distance >= 0 if causal else True
    return mx.array(np.where(key < 0, distance < window, in_block))
