"""Attention of blocks' rows over their long contexts and each other, in several ways.

queries, result  [1, heads, all rows, width]
stored           each sequence's keys and values
sight            which of those each row sees
"""

import math
from collections.abc import Callable, Sequence
from itertools import accumulate, chain
from typing import Any

import mlx.core as mx
from mlx_lm.models.base import quantized_scaled_dot_product_attention

from .forest import built_once
from .launch import MAX_THREADS, SLOTS, filled, metal_kernel
from .sight import Quantization, Sight, Stored

Way = Callable[[mx.array, Sequence[Stored], float, Sight], mx.array]

WIDTHS = (64, 128, 256)
_BITS = (2, 4, 8)  # of a quantized entry, which then never straddles two words
_QUANTIZED_SLOTS = SLOTS // 2  # a quantized cache has six buffers, and Metal binds 31

_KEYS_PER_STEP = 64
# Four KV heads then make 160 threadgroups, which 10, 16, 20, 32 or 40 GPU cores share evenly.
_MOST_SPANS = 40
# In tiles of 8 queries. A thread keeps 1/32 of the width for each tile in its registers, and four
# of the 256 threads keep each query's softmax.
_MOST_TILES, _MOST_SUMS_PER_THREAD = 8, 48

# What MLX 0.32.5 fuses on Metal: up to 8 rows, and this many rows times the heads of a group.
_FUSED_ROWS, _FUSED_WITH_A_MASK, _FUSED_IN_A_CHAIN = 8, 32, 128


def kernel_serves(width: int, quantization: Quantization | None) -> bool:
    return width in WIDTHS and (quantization is None or quantization.bits in _BITS)


def tree_attention(
    queries: mx.array,
    stored: Sequence[Stored],
    scale: float,
    sight: Sight,
    tiles: int = 0,
    exact: bool = False,
    dtype: mx.Dtype | None = None,
) -> mx.array:
    """Two dispatches for all the sequences: each span of their keys, and then the spans' merge.

    A block has at most 64 rows. With `tiles`, one build of the kernel serves every size. With
    `exact`, a row's bits depend on nothing else in the pass; a chain may then be longer, and there
    is no window. The result has the type `dtype`, or that of the queries.
    """
    quantization, dtype = stored[0].quantization, dtype or queries.dtype
    slots = _QUANTIZED_SLOTS if quantization else SLOTS
    if len(stored) > slots:
        first, rest = mx.split(queries, [sight.forest.starts[slots]], axis=2)
        halves = [
            (first, stored[:slots], scale, sight.part(0, slots)),
            (rest, stored[slots:], scale, sight.part(slots, len(stored))),
        ]
        return joined_by_rows([tree_attention(*each, tiles, exact, dtype) for each in halves])

    _, heads, rows, width = queries.shape
    arrays = [_arrays_of(each) for each in stored]
    kv_heads = arrays[0][0].shape[1]
    most_queries = heads // kv_heads * max(sight.forest.rows)
    tiles = tiles or tiles_for(most_queries, width)
    places = tuple((each.first, own[0].shape[2]) for each, own in zip(stored, arrays, strict=True))
    table, threadgroups, partial_rows = _layout(sight, places, exact)

    names = "keys* values*"
    template = {"HEADS": heads, "KV_HEADS": kv_heads, "WIDTH": width, "TILES": tiles}
    if quantization:
        names = "keys* key_scales* key_biases* values* value_scales* value_biases*"
        template |= {"GROUP_SIZE": quantization.group_size, "BITS": quantization.bits}
    kernel = metal_kernel(
        "tree_attention", f"queries scale forest table {names}", "sums norms", slots
    )
    by_span = kernel(
        inputs=[
            queries.swapaxes(1, 2),  # as RoPE by rows leaves them, so that MLX need not copy them
            mx.array([scale], mx.float32),
            sight.forest.table,
            table,
            *chain(*zip(*filled(arrays, slots), strict=True)),
        ],
        template=[*template.items(), ("EXACT", int(exact))],
        grid=(threadgroups * MAX_THREADS, kv_heads, math.ceil(most_queries / (8 * tiles))),
        threadgroup=(MAX_THREADS, 1, 1),
        output_shapes=[(partial_rows, heads, width), (partial_rows, heads, 2)],
        output_dtypes=[mx.float32, mx.float32],
    )
    (out,) = metal_kernel("tree_attention_merge", "sums norms forest table", "out")(
        inputs=[*by_span, sight.forest.table, table],
        template=[("T", dtype), ("HEADS", heads), ("WIDTH", width)],
        grid=(width, heads, rows),
        threadgroup=(width, 1, 1),
        output_shapes=[(1, rows, heads, width)],
        output_dtypes=[dtype],
    )
    return out.swapaxes(1, 2)  # models swap them back, and then need no copy


def tiles_for(queries: int, width: int) -> int:
    """The tiles of each of the fewest threadgroups that can share a KV head's queries.

    Metal builds the kernel anew for each number of tiles.
    """
    tiles = math.ceil(queries / 8)
    threadgroups = math.ceil(tiles / min(_MOST_TILES, _MOST_SUMS_PER_THREAD * 32 // width))
    return math.ceil(tiles / threadgroups)


def _arrays_of(stored: Stored) -> list[mx.array]:
    return list(chain(*stored.buffers) if stored.quantization else stored.buffers)


@built_once
def _layout(
    sight: Sight, places: tuple[tuple[int, int], ...], exact: bool
) -> tuple[mx.array, int, int]:
    """The kernel's `table`, its threadgroups for a KV head, and the rows that all spans give.

    `places` has each sequence's first row in its buffers, and their capacity. The sequences share
    the spans by their lengths, unless they are exact.
    """
    rows = sight.forest.rows
    lengths = [context + own for context, own in zip(sight.contexts, rows, strict=True)]
    if exact:  # the last span is the rows' tails, each of which has a threadgroup
        spans = [min((length - 1) // _KEYS_PER_STEP, _MOST_SPANS) + 1 for length in lengths]
        ends = list(accumulate(count - 1 + own for count, own in zip(spans, rows, strict=True)))
    else:
        span_length = max(2 * _KEYS_PER_STEP, sum(lengths) / _MOST_SPANS)
        spans = [math.ceil(length / span_length) for length in lengths]
        ends = list(accumulate(spans))
    first_rows = [0, *accumulate(count * own for count, own in zip(spans, rows, strict=True))]

    table = [sight.window or 0, int(sight.sees_whole_block)]
    for place in filled(range(len(rows)), SLOTS):
        table += [ends[place], spans[place], first_rows[place], lengths[place]]
        table += places[place]
    return mx.array(table, mx.int32), ends[-1], first_rows[-1]


def apart(
    way_for: Callable[[Sight], Way],
    queries: mx.array,
    stored: Sequence[Stored],
    scale: float,
    sight: Sight,
) -> mx.array:
    """Each sequence by itself, in the way that `way_for` gives it."""
    if len(stored) == 1:
        return way_for(sight)(queries, stored, scale, sight)
    each = zip(mx.split(queries, sight.forest.starts[1:-1], 2), stored, sight.each, strict=True)
    return joined_by_rows([way_for(own)(q, [kv], scale, own) for q, kv, own in each])


def joined_by_rows(results: Sequence[mx.array]) -> mx.array:
    """With the rows first in memory, as models swap them there next, and then need no copy."""
    if len(results) == 1:
        return results[0]
    return mx.concatenate([each.swapaxes(1, 2) for each in results], axis=1).swapaxes(1, 2)


def one_call(
    queries: mx.array,
    stored: Sequence[Stored],
    scale: float,
    sight: Sight,
    sinks: mx.array | None = None,
) -> mx.array:
    """For one sequence: MLX's own attention, as the model would call it."""
    ((keys, values, _, _, quantization),) = stored
    if quantization:  # this scales the array that it is given in place, so it gets its own
        mask: Any = sight.mask(0)
        return quantized_scaled_dot_product_attention(
            queries[:], keys, values, scale, mask, *quantization
        )
    return mx.fast.scaled_dot_product_attention(
        queries, keys, values, scale=scale, mask=sight.mask(0), sinks=sinks
    )


def fused_calls(
    queries: mx.array, stored: Sequence[Stored], scale: float, sight: Sight
) -> mx.array:
    """For one sequence whose rows see no later one: MLX's attention on a few rows at a time, so
    that each call stays fused."""
    ((keys, values, *_),), (context,), mask = stored, sight.contexts, sight.mask(0)
    _, heads, rows, _ = queries.shape
    fused = _FUSED_WITH_A_MASK if isinstance(mask, mx.array) else _FUSED_IN_A_CHAIN
    at_once, parts = min(max(fused * keys.shape[1] // heads, 1), _FUSED_ROWS), []
    for start in range(0, rows, at_once):
        stop = min(start + at_once, rows)
        # "causal" lines the last row up with the last key.
        seen = (each[:, :, : context + stop] for each in (keys, values))
        own_mask = mask[start:stop, : context + stop] if isinstance(mask, mx.array) else mask
        own = queries[:, :, start:stop]
        parts.append(mx.fast.scaled_dot_product_attention(own, *seen, scale=scale, mask=own_mask))
    return mx.concatenate(parts, axis=2)


def folded(queries: mx.array, stored: Sequence[Stored], scale: float, sight: Sight) -> mx.array:
    """The way for a CPU, where nothing is fused: two products and a softmax for each sequence.

    The heads of a group are folded into the rows, so a KV head's keys are read once.
    """
    _, heads, rows, width = queries.shape
    group = heads // (kv_heads := stored[0].keys.shape[1])
    by_row = (queries * scale).reshape(kv_heads, group, rows, width).swapaxes(1, 2)
    bounds = [start * group for start in sight.forest.starts[1:-1]]
    mixed = []
    for place, own in enumerate(mx.split(by_row.reshape(1, kv_heads, -1, width), bounds, 2)):
        keys, values = stored[place].keys.swapaxes(2, 3), stored[place].values
        bias = sight.bias(place, group, queries.dtype)
        scores = own @ keys if bias is None else mx.addmm(bias, own, keys)
        mixed.append(mx.softmax(scores, axis=-1, precise=True) @ values)
    by_head = mx.concatenate(mixed, axis=2).reshape(kv_heads, rows, group, width)
    return by_head.swapaxes(0, 1).reshape(1, rows, heads, width).swapaxes(1, 2)
