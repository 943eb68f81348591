"""A block's attention to itself and to the context."""

from collections.abc import Sequence
from functools import lru_cache

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from .config import DrafterConfig
from .context import LayerContext
from .packing import PackedBlocks, split_rows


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
        self, x: mx.array, packed: PackedBlocks, caches: Sequence[LayerContext]
    ) -> mx.array:
        """`x` is `[all rows, hidden]`. Each block sees itself and its own sequence's context."""
        # Context and block share their projections, so one pass over the weights serves both.
        pairs = list(zip(packed.new_contexts, split_rows(x, packed.lengths), strict=True))
        joined = mx.concatenate([rows for pair in pairs for rows in pair])
        lengths = [len(context) + len(block) for context, block in pairs]
        keys, values = (split_rows(each, lengths, axis=2) for each in self._project(joined))
        queries = split_rows(self.q_norm(self._heads(self.q_proj(x))), packed.lengths, axis=2)
        mixed = mx.concatenate(
            list(map(self._attend, queries, keys, values, packed.positions, caches)), axis=2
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
    """`[rows, context + rows]`. Past the window it is the same each cycle: no work for the GPU."""
    if window is None or context + rows <= window:
        return "causal" if causal else None
    key = np.arange(-context, rows)
    distance = np.arange(rows)[:, None] - key
    in_block = distance >= 0 if causal else True
    return mx.array(np.where(key < 0, distance < window, in_block))
