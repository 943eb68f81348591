"""Attention of a block's rows over a long context and each other, in three ways.

queries, result  [1, heads, rows, width]
keys, values     [1, KV heads, context + rows, width]; they may be slices of a cache's buffer
mask             "causal" for a chain, or bool [rows, context + rows] that hides none of the context
"""

import math
from functools import cache

import mlx.core as mx
import numpy as np

from .launch import MAX_THREADS, metal_kernel

WIDTHS = (64, 128, 256)

_KEYS_PER_STEP = 64
# Four KV heads then make 160 threadgroups, which 10, 16, 20, 32 or 40 GPU cores share evenly.
_MOST_SPANS = 40
# In tiles of 8 queries. A thread keeps 1/32 of the width for each tile in its registers, and four
# of the 256 threads keep each query's softmax.
_MOST_TILES, _MOST_SUMS_PER_THREAD = 8, 48

# What MLX 0.32.5 fuses on Metal: up to 8 rows, and this many rows times the heads of a group.
_FUSED_ROWS, _FUSED_WITH_A_MASK, _FUSED_IN_A_CHAIN = 8, 32, 128


def tree_attention(
    queries: mx.array, keys: mx.array, values: mx.array, scale: float, mask: mx.array | str
) -> mx.array:
    """Two dispatches: each span of the keys, and then their merge."""
    _, heads, rows, width = queries.shape
    _, kv_heads, length, _ = keys.shape
    batches, tiles = tiling(heads // kv_heads * rows, width)
    spans = min(math.ceil(length / (2 * _KEYS_PER_STEP)), _MOST_SPANS)
    seen = _chain_mask(rows) if isinstance(mask, str) else mask

    by_span = metal_kernel(
        "tree_attention", "queries keys values scale mask", "sums norms", takes_strides=True
    )(
        inputs=[queries, keys, values, mx.array([scale], mx.float32), seen],
        template=[("WIDTH", width), ("TILES", tiles)],
        grid=(spans * MAX_THREADS, kv_heads, batches),
        threadgroup=(MAX_THREADS, 1, 1),
        output_shapes=[(spans, rows, heads, width), (spans, rows, heads, 2)],
        output_dtypes=[mx.float32, mx.float32],
    )
    (out,) = metal_kernel("tree_attention_merge", "sums norms", "out")(
        inputs=by_span,
        template=[("T", queries.dtype), ("WIDTH", width)],
        grid=(width, rows * heads, 1),
        threadgroup=(width, 1, 1),
        output_shapes=[(1, rows, heads, width)],
        output_dtypes=[queries.dtype],
    )
    return out.swapaxes(1, 2)  # models swap them back, and then need no copy


def tiling(queries: int, width: int) -> tuple[int, int]:
    """How many threadgroups share a KV head's queries, and the tiles of each.

    Metal builds the kernel anew for each number of tiles.
    """
    tiles = math.ceil(queries / 8)
    batches = math.ceil(tiles / min(_MOST_TILES, _MOST_SUMS_PER_THREAD * 32 // width))
    return batches, math.ceil(tiles / batches)


def tree_attention_twin(
    queries: mx.array, keys: mx.array, values: mx.array, scale: float, mask: mx.array | str
) -> mx.array:
    """MLX's attention on a few rows at a time, so that each call stays fused."""
    _, heads, rows, _ = queries.shape
    context, group = keys.shape[2] - rows, heads // keys.shape[1]
    fused = _FUSED_IN_A_CHAIN if isinstance(mask, str) else _FUSED_WITH_A_MASK
    at_once, parts = min(max(fused // group, 1), _FUSED_ROWS), []
    for start in range(0, rows, at_once):
        stop = min(start + at_once, rows)
        # No row sees a later one, and "causal" lines the last row up with the last key.
        own_keys, own_values = (each[:, :, : context + stop] for each in (keys, values))
        own_mask = mask if isinstance(mask, str) else mask[start:stop, : context + stop]
        parts.append(one_call(queries[:, :, start:stop], own_keys, own_values, scale, own_mask))
    return mx.concatenate(parts, axis=2)


def one_call(
    queries: mx.array, keys: mx.array, values: mx.array, scale: float, mask: mx.array | str
) -> mx.array:
    """MLX's own attention, as the model would call it."""
    return mx.fast.scaled_dot_product_attention(queries, keys, values, scale=scale, mask=mask)


@cache
def _chain_mask(rows: int) -> mx.array:
    return mx.array(np.tri(rows, dtype=bool))
