import mlx.core as mx
import numpy as np
import pytest

from dflash2_mlx.kernels.pair_scores import NO_ANCHOR, pair_scores, pair_scores_twin

from .arrays import QWEN, assert_close, exact, normal

SHAPES = {
    # rows, k, rank, vocab; a block of N has N - 1 rows
    "block of 5": (4, QWEN.top_k, QWEN.rank, QWEN.vocab),
    "block of 8": (7, QWEN.top_k, QWEN.rank, QWEN.vocab),
    "ragged": (3, 5, 45, 99),
    "three blocks": (11, 4, 40, 99),
    "one row": (1, 16, 32, 99),
    "rank below a SIMD group, in constant memory": (2, 3, 2, 3),
}
# A score is a sum of up to 256 products of order 1, in any order.
ATOL = 2e-4


def formula(logits, candidates, anchors, hidden, predecessors, successors, multiplier, cap):
    u, cap = exact(logits) * multiplier.item(), cap.item()
    if cap > 0:
        u = cap * np.tanh(u / cap)
    rows, k = candidates.shape
    scores = np.empty((rows, k, k))
    for t, i in np.ndindex(rows, k):
        a = anchors[t] if anchors[t] != NO_ANCHOR else candidates[t - 1, i]
        products = exact(predecessors[a]) * exact(hidden[t]) * exact(successors[candidates[t]])
        scores[t, i] = u[t] + products.sum(axis=-1)
    return scores


def arguments(rows, k, rank, vocab, dtype=mx.float32, multiplier=1.0, cap=0.0):
    random = np.random.default_rng(0)
    ids = np.stack([random.choice(vocab, k, replace=False) for _ in range(rows)])
    ids[0, 0], ids[-1, -1] = vocab - 1, 0
    # Past seven rows, further blocks start.
    anchors = np.where(np.isin(np.arange(rows), [0, 7, 8]), np.arange(rows) + vocab // 2, NO_ANCHOR)

    def codebook():
        # Random numbers for 248,320 rows take seconds, so only the rows in use get them.
        used = mx.array(np.union1d(ids, anchors[anchors >= 0]))
        book = mx.zeros((vocab, rank), dtype)
        book[used] = normal(random, used.size, rank, dtype=dtype)
        return book

    return [
        normal(random, rows, k) * 10,
        mx.array(ids, mx.uint32),
        mx.array(anchors, mx.int32),
        normal(random, rows, rank, dtype=dtype),
        codebook(),
        codebook(),
        mx.array([multiplier]),
        mx.array([cap]),
    ]


@pytest.fixture(params=[mx.float32, mx.bfloat16], ids=str)
def dtype(request):
    return request.param


@pytest.fixture(params=SHAPES)
def call(request, dtype):
    return arguments(*SHAPES[request.param], dtype)


def test_the_twin_follows_the_formula(call):
    scores = pair_scores_twin(*call)
    assert scores.dtype == mx.float32
    assert_close(scores, formula(*call), ATOL)


def test_the_kernel_agrees_with_its_twin(call, launched):
    assert_close(pair_scores(*call), pair_scores_twin(*call), ATOL)
    assert launched == ["dflash2_pair_scores"]


@pytest.mark.usefixtures("launched")
@pytest.mark.parametrize("function", [pair_scores, pair_scores_twin])
@pytest.mark.parametrize("multiplier", [1.0, 0.2, 3.0])
@pytest.mark.parametrize("cap", [0.0, 0.5, 20.0])
def test_logits_are_multiplied_then_capped(function, multiplier, cap):
    call = arguments(*SHAPES["ragged"], multiplier=multiplier, cap=cap)
    call[0][1] = mx.array([-np.inf, np.inf, np.nan, 0.0, 1e4])
    assert_close(function(*call), formula(*call), ATOL)
