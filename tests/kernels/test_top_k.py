"""Ids are compared exactly, ties included.

That holds for the twin on a GPU too: MLX's Metal sort, which also serves `argpartition`, swaps
and merges on a strict `<` (kernels/sort.h), so equal entries keep their order.
"""

import mlx.core as mx
import numpy as np
import pytest

from dflash2_mlx.kernels.top_k import top_k, top_k_twin
from tests.support.soak import SOAK, sized

from .arrays import QWEN, exact, normal

SLICE = 4096  # entries of one threadgroup in the first pass
RAGGED = 2 * SLICE + 5  # the last slice has fewer than k entries


def random_rows(rows, vocab):
    return exact(normal(np.random.default_rng(0), rows, vocab)) * 4


def awkward_rows():
    rows = {name: random_rows(1, RAGGED)[0] for name in ("nan", "inf", "tail", "thread", "zeros")}
    rows["nan"][::3] = np.nan
    rows["inf"][[7, SLICE, RAGGED - 1]] = np.inf
    rows["tail"][-16:] += 100
    rows["thread"][37:SLICE:256] += 100  # every winner in one thread's registers
    rows["zeros"] = np.where(rows["zeros"] > 0, 0.0, -0.0)
    rows["few"] = np.full(RAGGED, -np.inf)
    rows["few"][[2, 5000, RAGGED - 1]] = 1, 3, 2
    rows["few"][[0, 4]] = np.nan
    return np.stack(
        [
            *rows.values(),
            np.round(random_rows(1, RAGGED)[0] / 4),  # ties on both sides of the k-th place
            random_rows(1, RAGGED)[0] - 100,
            np.arange(RAGGED),
            *(np.full(RAGGED, value) for value in (1.5, -np.inf, np.nan)),
        ]
    )


def cases():
    # A block of N has N - 1 rows of logits.
    if SOAK:
        yield "block of 5", lambda: random_rows(4, QWEN.vocab), QWEN.top_k, [mx.float32, mx.float16]
    rows = sized(2, soak=7)
    yield f"block of {rows + 1}", lambda: random_rows(rows, QWEN.vocab), QWEN.top_k, [mx.bfloat16]
    every = [mx.float32, mx.bfloat16, mx.float16]
    yield "ties, infinities and NaN", awkward_rows, 16, every
    yield "whole slices", lambda: random_rows(2, 2 * SLICE), 16, [mx.float32]
    yield "one row", lambda: random_rows(1, 1000), 16, every
    yield "k of 1", lambda: random_rows(3, SLICE + 1), 1, [mx.float32]
    yield "k above a SIMD group", lambda: random_rows(2, 7 * SLICE + 9), 40, [mx.bfloat16]
    yield "the whole row, in constant memory", lambda: random_rows(1, 5), 5, [mx.float32]


@pytest.fixture(
    params=[
        pytest.param((rows, k, dtype), id=f"{name}-{dtype}")
        for name, rows, k, dtypes in cases()
        for dtype in dtypes
    ]
)
def call(request):
    rows, k, dtype = request.param
    return mx.array(rows().astype(np.float32)).astype(dtype), k


def formula(logits, k):
    logits = exact(logits)
    logits[np.isnan(logits)] = -np.inf
    ids = np.argsort(-logits, axis=-1, kind="stable")[:, :k]
    return np.take_along_axis(logits, ids, axis=-1), ids


def assert_same(got, expected):
    assert [array.dtype for array in got] == [mx.float32, mx.uint32]
    assert [array.tolist() for array in got] == [array.tolist() for array in expected]


def test_the_twin_follows_the_formula(call):
    assert_same(top_k_twin(*call), formula(*call))


def test_the_kernel_agrees_with_its_twin(call, launched):
    assert_same(top_k(*call), top_k_twin(*call))
    assert launched == ["dflash2_top_k"] * 2
