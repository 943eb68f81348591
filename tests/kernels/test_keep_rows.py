import mlx.core as mx
import numpy as np
import pytest

from dflash2_mlx.kernels.examples import DeltaShapes, keep_rows_examples
from dflash2_mlx.kernels.keep_rows import keep_rows, keep_rows_twin
from tests.metal_on_cpu.trace import primitives

from .arrays import QWEN_DELTA, assert_close, exact

RAGGED = DeltaShapes(2, 40, 6, 5, mx.float32, taps=3)


def formula(*call):
    (k, v, g, beta, inputs, (state,)), path = map(exact, call[:-1]), call[-1].tolist()
    k, remembered = np.repeat(k, v.shape[1] // k.shape[1], axis=1), inputs.shape[1] - len(v)
    for row in path:
        state = state * g[row, :, None, None]
        surprise = v[row] - np.einsum("hvk,hk->hv", state, k[row])
        state = state + np.einsum("h,hv,hk->hvk", beta[row], surprise, k[row])
    read = np.concatenate([inputs[:, :remembered], inputs[:, remembered:][:, path]], axis=1)
    return read[:, -remembered:], state[None]


def assert_is_the_formula(function, call):
    for got, expected in zip(function(*call), formula(*call), strict=True):
        assert_close(got, expected)


@pytest.mark.parametrize("function", [keep_rows, keep_rows_twin])
@pytest.mark.parametrize(
    "shapes",
    [RAGGED, DeltaShapes(1, 64, 1, 1, mx.float16), RAGGED._replace(dtype=mx.bfloat16)],
    ids=str,
)
def test_at_ragged_shapes(launched, shapes, function):
    calls = keep_rows_examples(shapes, rows=70)
    for call in (*calls, (*calls[0][:-1], mx.array([0]))):
        assert_is_the_formula(function, call)


def test_at_qwens_shapes(launched):
    call = keep_rows_examples(QWEN_DELTA)[0]
    assert_is_the_formula(keep_rows, call)
    assert launched == ["dflash2_keep_rows"]


def test_nothing_is_cast_or_copied_around_it():
    (only,) = primitives(keep_rows, *keep_rows_examples(QWEN_DELTA)[0])
    assert only["name"] == "CustomKernel"
