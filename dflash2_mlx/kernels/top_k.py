"""The k highest entries of each row, best first; a tie goes to the lower id, NaN counts as -inf.

Takes `[rows, vocab]`; gives float32 values and uint32 ids, both `[rows, k]`.
"""

import math

import mlx.core as mx

from .launch import MAX_THREADS, metal_kernel

# Entries in one thread's registers: a 248,320-wide row makes 61 slices.
_HELD = 16
# For the twin. Vocabularies are padded to a multiple of it.
_RUN = 64


def top_k(logits: mx.array, k: int) -> tuple[mx.array, mx.array]:
    """Two dispatches: the best of each slice, then the best of those."""
    values, ids = _best_of_slices(logits, None, k, _HELD)
    return _best_of_slices(values, ids, k, math.ceil(values.shape[1] / MAX_THREADS))


def _best_of_slices(
    values: mx.array, ids: mx.array | None, k: int, held: int
) -> tuple[mx.array, mx.array]:
    rows, width = values.shape
    slices = math.ceil(width / (held * MAX_THREADS))
    top_values, top_ids = metal_kernel("top_k", "values ids", "top_values top_ids")(
        inputs=[values, values if ids is None else ids],
        template=[
            ("K", k),
            ("WIDTH", width),
            ("HELD", held),
            ("THREADS", MAX_THREADS),
            ("HAS_IDS", ids is not None),
        ],
        grid=(slices * MAX_THREADS, rows, 1),
        threadgroup=(MAX_THREADS, 1, 1),
        output_shapes=[(rows, slices * k)] * 2,
        output_dtypes=[mx.float32, mx.uint32],
    )
    return top_values, top_ids


def top_k_twin(logits: mx.array, k: int) -> tuple[mx.array, mx.array]:
    rows, width = logits.shape
    if width % _RUN or width <= k * _RUN:
        return _by_sorting(logits, k)
    # The k best entries lie in the k runs with the best maxima, so only those are sorted.
    runs = mx.where(mx.isnan(logits), -mx.inf, logits).reshape(rows, -1, _RUN)
    chosen = mx.sort(_by_sorting(runs.max(axis=-1), k)[1], axis=-1)
    entries = mx.take_along_axis(runs, chosen[..., None], axis=1).reshape(rows, -1)
    values, places = _by_sorting(entries, k)
    return values, mx.take_along_axis(chosen, places // _RUN, axis=-1) * _RUN + places % _RUN


def _by_sorting(logits: mx.array, k: int) -> tuple[mx.array, mx.array]:
    cost = mx.where(mx.isnan(logits), mx.inf, -logits)
    ids = mx.sort(mx.argpartition(cost, k - 1, axis=-1)[:, :k], axis=-1)
    cost = mx.take_along_axis(cost, ids, axis=-1)
    order = mx.argsort(cost, axis=-1)
    values = -mx.take_along_axis(cost, order, axis=-1).astype(mx.float32)
    return values, mx.take_along_axis(ids, order, axis=-1)
