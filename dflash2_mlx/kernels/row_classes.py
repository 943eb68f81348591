"""Which numbers of rows give a product the same bits on this device, and keeping to those.

A device takes another kernel for each class of row counts, and each adds up in its own order.
Nothing is assumed about the classes, and nothing is timed: they are read from the bits.
"""

import os
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import mlx.core as mx
import numpy as np
from mlx.utils import tree_map

from ..system.store import Measurement

RowClass = tuple[int, ...]  # row counts, rising, at which a row has the same bits in every place
Product = Callable[..., Any]  # from arrays `[..., width]` to one or more with the same rows
Example = tuple[mx.array, ...]  # one row of each of a product's arguments, as `[1, 1, width]`

COUNTS = range(1, 17)  # those that are tried
_USUAL_COUNTS = range(4, 17)  # of most blocks
_SETTINGS = ("MLX_", "OPENBLAS_", "LD_PRELOAD")  # variables that can choose other kernels

# Two orders of a sum can agree by chance, so this many sums are made to cancel: some in each
# example, and in more examples if the matrix is narrow enough for that to be cheap.
_SUMS_PER_EXAMPLE, _SUMS_OF_A_NARROW_MATRIX, _NARROW_UNDER = 8, 32, 4096
_CORRECTIONS, _CHANNELS_PER_SUM = 2, 2
_LOUDNESS = 16  # keeps what is left of a sum above float16's smallest numbers
_EXAMPLES_FOR_EXPERTS = 4


def stored_class(subject: str, find: Callable[[], RowClass]) -> RowClass:
    """What `find` gave on this machine for the product that `subject` describes."""

    def parse(stored: list[int]) -> RowClass:
        if not stored or stored != [count for count in COUNTS if count in stored]:
            raise ValueError("it is no class of row counts")
        return tuple(stored)

    settings = sorted(item for item in os.environ.items() if item[0].startswith(_SETTINGS))
    file = Measurement("rows", f"{subject}, with {settings}")
    if not (counts := file.recall(parse)):
        file.store(list(counts := find()))
    return counts


def best_class(product: Product, examples: Sequence[Example]) -> RowClass:
    """The class with most of the usual counts; of two such, the one with the larger counts."""
    classes = defaultdict(list)
    for count in COUNTS:
        answers = [product(*(mx.tile(x, (1, count, 1)) for x in each)) for each in examples]
        joined = mx.concatenate([each.reshape(count, -1) for each in answers], axis=1)
        bits = np.array(joined.view(mx.uint8))
        if (bits == bits[0]).all():
            classes[bits[0].tobytes()].append(count)
    return tuple(max(classes.values(), key=lambda own: (len({*own} & {*_USUAL_COUNTS}), own[-1])))


def in_class(counts: RowClass, product: Product, *arrays: mx.array) -> Any:
    """`product(*arrays)`, in calls that each have one of those numbers of rows."""
    leading, rows = arrays[0].shape[:-1], arrays[0].size // arrays[0].shape[-1]
    if rows in counts and leading in [(rows,), (1, rows)]:
        return product(*arrays)

    def of_some(start: int) -> Any:
        count = min(rows - start, counts[-1])
        own = [x.reshape(1, rows, -1)[:, start : start + count] for x in arrays]
        if not (spare := next(each for each in counts if each >= count) - count):
            return product(*own)
        padded = product(*(mx.pad(x, [(0, 0), (0, spare), (0, 0)]) for x in own))
        return tree_map(lambda y: y[:, :count], padded)

    def joined(*pieces: mx.array) -> mx.array:
        return mx.concatenate(list(pieces), axis=1).reshape(*leading, *pieces[0].shape[2:])

    return tree_map(joined, *map(of_some, range(0, rows, counts[-1])))


def cancelling_examples(linear: Product, width: int, dtype: mx.Dtype) -> list[Example]:
    """Rows for which the terms of some outputs cancel, so that only their rounding is left.

    A device adds up in float32. With plain noise, another order would show in one 16-bit output of
    thousands, and so in none of a gate's.
    """
    random = np.random.default_rng(0)
    outputs = linear(mx.zeros((1, 1, width), dtype)).shape[-1]
    sums = max(1, min(_SUMS_PER_EXAMPLE, outputs, width // (2 * _CORRECTIONS * _CHANNELS_PER_SUM)))
    chosen = mx.array(random.permutation(outputs)[:sums])

    def answers(rows: np.ndarray) -> np.ndarray:
        return np.array(linear(mx.array(rows, dtype)[None])[0][:, chosen].astype(mx.float32))

    # Some channels are kept free. Each group of them takes away what the outputs still have, up to
    # its own rounding, which the next group takes away.
    free = random.permutation(width)[: min(_CORRECTIONS * _CHANNELS_PER_SUM * sums, width // 2)]
    count = _SUMS_OF_A_NARROW_MATRIX // sums if outputs < _NARROW_UNDER else 1
    rows = _LOUDNESS * random.standard_normal((count, width), np.float32)
    rows[:, free] = 0
    for channels in filter(len, np.array_split(free, _CORRECTIONS)):
        weights = answers(channels[:, None] == np.arange(width))
        rows[:, channels] = -answers(rows) @ np.linalg.pinv(weights)
    return [(mx.array(row, dtype)[None, None],) for row in rows]


def examples_for_experts(x: mx.array, experts: mx.array) -> list[Example]:
    """Noise like one row of `x`, for as many experts as each row has. Those have so many outputs
    that another order shows in some, and the second matrix spreads that to the rest."""
    random, indices = np.random.default_rng(0), mx.arange(experts.shape[-1], dtype=experts.dtype)
    rows = random.standard_normal((_EXAMPLES_FOR_EXPERTS, 1, 1, x.shape[-1]), np.float32)
    return [(mx.array(row, x.dtype), indices[None, None]) for row in rows]
