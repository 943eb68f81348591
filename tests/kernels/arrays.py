"""Inputs and comparisons that the kernel tests share."""

import mlx.core as mx
import numpy as np

from dflash2_mlx.kernels.examples import AttentionShapes, Shapes
from dflash2_mlx.kernels.gated_delta import DeltaShapes

# The published drafter for Qwen3.8-27B, at a block of 8.
QWEN = Shapes(
    rows=8,
    width=5120,
    taps=2,
    group=16,
    vocab=248_320,
    top_k=16,
    rank=256,
    dtype=mx.bfloat16,
    logits_dtype=mx.bfloat16,
)
# Qwen3.8-27B's own gated-delta layers.
QWEN_DELTA = DeltaShapes(key_heads=16, key_width=128, heads=48, width=128, dtype=mx.bfloat16)
QWEN_ATTENTION = AttentionShapes(heads=24, kv_heads=4, width=256, dtype=mx.bfloat16)


def normal(random: np.random.Generator, *shape: int, dtype: mx.Dtype = mx.float32) -> mx.array:
    return mx.array(random.standard_normal(shape, np.float32)).astype(dtype)


def exact(array: mx.array) -> np.ndarray:
    """The same numbers in float64, in which the formulas are stated."""
    return np.array(array.astype(mx.float32), np.float64)


def assert_close(got: mx.array, expected: mx.array | np.ndarray, atol: float = 1e-5) -> None:
    """Equal but for the order of float32 sums and one rounding to the result's type."""
    if isinstance(expected, mx.array):
        assert got.dtype == expected.dtype
        expected = exact(expected)
    rtol = 1e-4 if got.dtype == mx.float32 else mx.finfo(got.dtype).eps
    assert got.shape == expected.shape
    np.testing.assert_allclose(exact(got), expected, rtol=rtol, atol=atol)
