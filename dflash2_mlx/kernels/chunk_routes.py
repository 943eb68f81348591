"""MLX's other ways to compute a prompt's chunk: checked and timed on the user's GPU.

Each is an offer. Where it is missing, wrong or slower, mlx-lm's way serves, and nothing is said.
"""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np
from mlx_lm.models.gated_delta import gated_delta_kernel

from ..system.store import Measurement
from .examples import AttentionShapes
from .gated_delta import DeltaShapes
from .launch import SIMD_WIDTH, on_metal
from .trials import Calls, best_seconds, fault_of

_log = logging.getLogger("dflash2_mlx")

TIMED_ROWS = (512, 1024, 2048)
_MUST_TAKE_UNDER = 0.97  # of the usual way's time
_TIMED_ROUNDS = 3
# Neither is a whole number of any kernel's tiles.
_CHECKED_ROWS, _CHECKED_KEYS = 77, 301


class Packing(NamedTuple):
    """The sizes of an affine quantized matrix."""

    outputs: int
    inputs: int
    group_size: int
    bits: int
    dtype: mx.Dtype


def fused_attention(q: mx.array, k: mx.array, v: mx.array, **options: Any) -> mx.array:
    """Writes no scores. For wide heads MLX does this only when told to, as it is slower."""
    return mx.fast.scaled_dot_product_attention(q, k, v, force_fused=True, **options)


def unpacked_product(x: mx.array, *packed: Any, **options: Any) -> mx.array:
    """Unpacks each weight once, where `mx.quantized_matmul` unpacks it for every tile of rows."""
    return x @ mx.dequantize(*packed, **options).T


def chunked_delta(q: mx.array, *rest: Any) -> tuple[mx.array, mx.array]:
    """The gated delta rule by matrix products over several rows, with mlx-lm's arguments."""
    out, state = mx.fast.gated_delta_update(q, *rest)
    return out.astype(q.dtype), state


def can_fuse(shapes: AttentionShapes) -> bool:
    if not on_metal():
        return False
    q = _normal(0, (1, _CHECKED_ROWS, shapes.heads, shapes.width), shapes.dtype).swapaxes(1, 2)
    size = (1, shapes.kv_heads, _CHECKED_KEYS + 1, shapes.width)
    k, v = (_normal(seed, size, shapes.dtype)[:, :, :-1] for seed in (1, 2))
    window = mx.array(np.tri(_CHECKED_ROWS, _CHECKED_KEYS, 9, bool))
    scale = shapes.width**-0.5

    def fused(mask: Any) -> mx.array:
        return fused_attention(q, k, v, scale=scale, mask=mask)

    def in_float32(mask: Any) -> mx.array:
        wide = (x.astype(mx.float32) for x in (q, k, v))
        return mx.fast.scaled_dot_product_attention(*wide, scale=scale, mask=mask).astype(q.dtype)

    return _is_sound("Fused attention", fused, in_float32, [("causal",), (window,)])


def rows_to_unpack(packing: Packing) -> int | None:
    """From how many rows on `unpacked_product` is the faster, if ever."""
    if not on_metal():
        return None
    options: dict[str, Any] = {"group_size": packing.group_size, "bits": packing.bits}
    weight = _normal(0, (packing.outputs, packing.inputs), packing.dtype) * packing.inputs**-0.5
    packed = mx.quantize(weight, packing.group_size, packing.bits)

    def example(rows: int) -> tuple[mx.array, ...]:
        return _normal(rows, (1, rows, packing.inputs), packing.dtype), *packed

    offer, usual = partial(unpacked_product, **options), partial(mx.quantized_matmul, **options)
    return _rows_to_win("The unpacked product", packing, offer, usual, example)


def rows_to_chunk(shapes: DeltaShapes) -> int | None:
    """From how many rows on `chunked_delta` is the faster, if ever."""
    if not on_metal() or shapes.key_width % SIMD_WIDTH:  # mlx-lm's kernel takes no other
        return None
    example = partial(_delta_example, shapes)
    return _rows_to_win("The chunked delta", shapes, chunked_delta, gated_delta_kernel, example)


def _rows_to_win(
    name: str,
    shapes: object,
    offer: Callable[..., Any],
    usual: Callable[..., Any],
    example: Callable[[int], tuple[mx.array, ...]],
) -> int | None:
    """The offer is timed once for a machine. If it wins, it is checked in every process."""

    def wins_at(rows: int) -> bool:
        mx.eval(call := example(rows))
        mx.synchronize()
        offered, usually = best_seconds([offer, usual], [call], _TIMED_ROUNDS)
        return offered < _MUST_TAKE_UNDER * usually

    measurement = Measurement("chunk", f"{name} at {shapes}")
    least = measurement.recall({rows: rows for rows in (0, *TIMED_ROWS)}.__getitem__)
    if least == 0 or not _is_sound(name, offer, usual, [example(_CHECKED_ROWS)]):
        return None
    if least is None:
        least = 0
        for rows in reversed(TIMED_ROWS):
            if not wins_at(rows):
                break
            least = rows
        measurement.store(least)
    return least or None


def _is_sound(name: str, offer: Callable, usual: Callable, calls: Calls) -> bool:
    if fault := fault_of(offer, usual, calls):
        _log.debug("%s is not used: it %s.", name, fault)
    return not fault


def _delta_example(shapes: DeltaShapes, rows: int) -> tuple[mx.array, ...]:
    """With what a chunked form finds hard: a run of equal keys, and a decay that has reached 0."""
    random = np.random.default_rng(0)
    q, k = random.standard_normal((2, 1, rows, shapes.key_heads, shapes.key_width), np.float32)
    q, k = (x / np.linalg.norm(x, axis=-1, keepdims=True) for x in (q, k))
    g, beta = random.uniform(0.5, 1, (2, 1, rows, shapes.heads))
    k[:, -40:], g[:, -40:], g[:, 5] = k[:, -1:], 0.999, 0
    v = _normal(0, (1, rows, shapes.heads, shapes.width), shapes.dtype)
    q, k, beta = (mx.array(x, shapes.dtype) for x in (q, k, beta))
    return q, k, v, mx.array(g, mx.float32), beta, _normal(1, shapes.state, mx.float32)


def _normal(seed: int, shape: tuple[int, ...], dtype: mx.Dtype) -> mx.array:
    return mx.random.normal(shape, dtype, key=mx.random.key(seed))
