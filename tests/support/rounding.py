"""A device on which 16 bits round by the number of rows, as they do on a Mac.

MLX's CPU backend gives a block the bits of single steps. Metal takes another kernel for each class
of row counts, and each adds up in its own order. Here each class scales its input by a factor of
its own, and divides that out of the result: the same product, with other roundings. Within a
class, a row's bits depend neither on its place nor on the other rows.
"""

from bisect import bisect_left
from contextlib import ExitStack, contextmanager
from functools import partial
from unittest.mock import patch

import mlx.core as mx
import mlx.nn as nn

from dflash2_mlx.kernels.launch import on_metal

# The most rows of each class of products but the last: `qmv`, `qmv_wide`, `qmv_mma`, then `qmm`.
CLASSES = (1, 3, 16)
PRECISIONS = ["4 bits", "bfloat16", "float16", "float32"]
_16_BITS = (mx.bfloat16, mx.float16)


def in_precision(module, precision):
    """Casts it in place, and gives it back. Weights of 4 bits compute in bfloat16."""
    is_quantized = precision == "4 bits"
    module.set_dtype(mx.bfloat16 if is_quantized else getattr(mx, precision))
    if is_quantized:
        nn.quantize(module, bits=4)
    return module


@contextmanager
def rounding_by_rows(classes=CLASSES):
    """Graphs that are built inside it round by classes. Metal is left to its own."""
    product = partial(_product, classes)
    stand_ins = [
        (mx.array, "__matmul__", product),
        (mx, "matmul", product),
        (mx, "quantized_matmul", product),
        (mx, "addmm", lambda _, c, a, b, alpha=1, beta=1: alpha * (a @ b) + beta * c),
        (mx, "gather_mm", _dense_experts),
        (mx, "gather_qmm", _experts),
        (mx.fast, "scaled_dot_product_attention", _attention),
    ]
    with ExitStack() as stack:
        for owner, name, stand_in in [] if on_metal() else stand_ins:
            stack.enter_context(patch.object(owner, name, _given(getattr(owner, name), stand_in)))
        yield


def attention_class(rows, group, keys, has_mask_array):
    """Metal's way for `rows` queries of `group` heads to each head of `keys` keys."""
    if rows <= 8 and rows * group <= 32:
        return 0 if keys < 1024 else 1  # the vector kernel, in one pass or in two
    if rows <= 8 and rows * group <= 128 and keys >= 128 and not has_mask_array:
        return 2  # `attention_split`
    return 3  # unfused


def _given(real, stand_in):
    return lambda *args, **options: stand_in(real, *args, **options)  # a partial is no method


def _product(classes, real, x, weight, *args, **options):
    # One matrix takes the rows of a whole batch together.
    rows = x.size // x.shape[-1] if weight.ndim <= 2 or x.ndim == 1 else x.shape[-2]
    return _rounded(bisect_left(classes, rows), x, lambda x: real(x, weight, *args, **options))


def _experts(real, x, *args, **options):
    """Each row has a product of its own, until there are so many that mlx-lm sorts them."""
    kind = 1 if options.get("sorted_indices") else 0
    return _rounded(kind, x, lambda x: real(x, *args, **options))


def _dense_experts(real, x, weights, **options):
    def widened(x):  # the CPU has this product in float32 alone
        return real(x.astype(mx.float32), weights.astype(mx.float32), **options).astype(x.dtype)

    return _experts(lambda x, **_: widened(x), x, **options)


def _attention(real, q, k, v, *, scale, mask=None, sinks=None, **options):
    if q.dtype not in _16_BITS:
        return real(q, k, v, scale=scale, mask=mask, sinks=sinks, **options)
    is_array = isinstance(mask, mx.array)
    kind = attention_class(q.shape[2], q.shape[1] // k.shape[1], k.shape[2], is_array)

    def wide(x):  # in 64 bits, the places of the keys and those that are masked leave no trace
        return x if x is None else x.astype(mx.float64)

    def attend(values):
        queries = wide(_scaled(q, _factor(kind)))
        own = {"scale": scale / _factor(kind), "mask": mask, "sinks": wide(sinks)}
        return real(queries, wide(k), wide(values), **own, **options).astype(q.dtype)

    return _rounded(kind, v, attend)


def _rounded(kind, x, linear):
    """`linear(x)`, as that class rounds it."""
    if not kind or x.dtype not in _16_BITS:
        return linear(x)
    return _scaled(linear(_scaled(x, _factor(kind))), 1 / _factor(kind))


def _factor(kind):
    return 0.89**kind  # never a power of two, which would round alike


def _scaled(x, factor):
    return (x.astype(mx.float32) * factor).astype(x.dtype)
