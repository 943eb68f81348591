"""Exact attention in plain ops: each row by itself, over the keys that it sees, oldest first.

The shape of every call then depends on the row's position alone. So on any device the row has the
same bits in a plain step, a chain and a tree.
"""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import mlx.core as mx
from mlx.utils import tree_map

from .forest import MAX_TREE_ROWS
from .sight import Quantization, Sight, Stored
from .tree_attention import apart, joined_by_rows

# A row's keys are out of order only among its last ones, as no tree is deeper than this.
_TAIL = MAX_TREE_ROWS
# A row of a tree copies the keys that it sees, if they are this few or lie in a window.
_MOST_COPIED = 4 * _TAIL


class Reach(NamedTuple):
    """A row sees the last `window` positions, its own included, and the first `pinned`."""

    window: int | None = None
    pinned: int = 0


_ALL = Reach()


def exact_twin(queries: mx.array, stored: Sequence[Stored], scale: float, sight: Sight) -> mx.array:
    def alone(own: mx.array, kv: Sequence[Stored], scale: float, sight: Sight) -> mx.array:
        return row_by_row(own, kv[0], scale, sight.forest.paths[0])

    return apart(lambda _: alone, queries, stored, scale, sight)


def row_by_row(
    queries: mx.array,
    stored: Stored,
    scale: float,
    paths: Sequence[Sequence[int]],
    reach: Reach = _ALL,
    sinks: mx.array | None = None,
) -> mx.array:
    """For one sequence. `paths` has each row's ancestors and then the row itself."""
    context, results = stored.length - len(paths), []
    for query, path in zip(mx.split(queries, len(paths), axis=2), paths, strict=True):
        seen = context + len(path)
        if reach.window and seen > reach.window + reach.pinned:
            stretches = [(0, reach.pinned), (seen - reach.window, seen)]
        else:
            stretches = [(0, seen)]
        take = partial(along, stored, context, path)
        if not reach.window and seen > _MOST_COPIED:
            parts = [take([(0, seen - _TAIL)]), take([(seen - _TAIL, seen)])]
        else:
            parts = [take(stretches)]
        if len(parts) == 1 and not stored.quantization:
            ((keys, values),) = parts
            results.append(
                mx.fast.scaled_dot_product_attention(query, keys, values, scale=scale, sinks=sinks)
            )
        else:
            results.append(_over_parts(query * scale, parts, stored.quantization, sinks))
    return joined_by_rows(results)


def along(
    stored: Stored, context: int, path: Sequence[int], stretches: list[tuple[int, int]]
) -> tuple[Any, Any]:
    """The keys and values at those stretches of positions, in a sequence that takes this path.

    One stretch whose rows are all in their places is a slice, and no copy.
    """
    in_place = context + sum(row == depth for depth, row in enumerate(path))

    def of(x: mx.array) -> mx.array:
        pieces = []
        for start, stop in stretches:
            if start < min(stop, in_place):
                pieces.append(x[:, :, start : min(stop, in_place)])
            if stop > max(start, in_place):
                moved = list(path[max(start, in_place) - context : stop - context])
                pieces.append(mx.take(x[:, :, context:], mx.array(moved), axis=2))
        return mx.concatenate(pieces, axis=2)

    return tree_map(of, (stored.keys, stored.values))


def _over_parts(
    query: mx.array,
    parts: list[tuple[Any, Any]],
    quantization: Quantization | None,
    sinks: mx.array | None,
) -> mx.array:
    """One softmax over several parts' keys, for a scaled query `[1, heads, 1, width]`."""

    def times(x: mx.array, matrix: Any, transpose: bool) -> mx.array:
        if quantization:
            words, scales, biases = matrix
            return mx.quantized_matmul(x, words, scales, biases, transpose, *quantization)
        return x @ (matrix.swapaxes(2, 3) if transpose else matrix)

    _, heads, _, width = query.shape
    kv_heads = (parts[0][0][0] if quantization else parts[0][0]).shape[1]
    by_group = query.reshape(1, kv_heads, -1, width)
    scores = [times(by_group, keys, transpose=True) for keys, _ in parts]
    ends = list(accumulate(each.shape[3] for each in scores))
    if sinks is not None:
        scores.append(sinks.reshape(1, kv_heads, -1, 1).astype(query.dtype))
    weights = mx.softmax(mx.concatenate(scores, axis=3), axis=-1, precise=True)
    first, *others = (
        times(weights[..., start:end], values, transpose=False)
        for start, end, (_, values) in zip([0, *ends], ends, parts, strict=False)
    )
    return sum(others, first).reshape(1, heads, 1, -1)
