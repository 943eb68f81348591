"""The test device rounds by classes of row counts, and by nothing else."""

from itertools import combinations

import mlx.core as mx
import mlx.nn as nn
import pytest
from mlx_lm.models.switch_layers import SwitchGLU

from dflash2_mlx.kernels.launch import on_metal
from tests.support.rounding import in_precision, rounding_by_rows
from tests.support.tiny import randomize

pytestmark = pytest.mark.skipif(on_metal(), reason="Metal rounds by its own classes")


def noise(*shape, seed=0):
    return mx.random.normal(shape, key=mx.random.key(seed)).astype(mx.bfloat16)


def in_16_bits(module, bits):
    return in_precision(randomize(module), "4 bits" if bits else "bfloat16")


def assert_classes(row_among, classes):
    """`row_among(rows, place)` is the result for one and the same row, among others."""
    results = []
    for counts in classes:
        first, *others = (row_among(n, place) for n in counts for place in {0, n // 2, n - 1})
        assert all(mx.array_equal(first, other) for other in others)
        results.append(first.astype(mx.float32))
    for one, other in combinations(results, 2):
        assert 0 < mx.linalg.norm(one - other) < 0.02 * mx.linalg.norm(one)


def among_others(function):
    def row_among(rows, place):
        x = noise(1, rows, 128, seed=rows)
        x[0, place] = noise(128)
        return function(x)[0, place]

    return row_among


@pytest.mark.parametrize(("bits", "bias"), [(None, False), (None, True), (4, False)])
def test_products(bits, bias):
    product = among_others(in_16_bits(nn.Sequential(nn.Linear(128, 96, bias)), bits))
    with rounding_by_rows():
        assert_classes(product, [[1], [2, 3], [4, 9, 16], [17, 64]])
    with rounding_by_rows(classes=(2, 8)):
        assert_classes(product, [[1, 2], [3, 8], [9]])
    assert_classes(product, [[1, 2, 4, 17]])  # the CPU's own way is back


@pytest.mark.parametrize("bits", [None, 4])
def test_experts(bits):
    experts = in_16_bits(SwitchGLU(128, 64, 4), bits)
    product = among_others(lambda x: experts(x, mx.tile(mx.array([3, 1]), (*x.shape[:2], 1))))
    with rounding_by_rows():
        assert_classes(product, [[1, 5, 31], [32, 40]])


@pytest.mark.parametrize(
    ("as_tree", "classes"),
    [(False, [[1, 2, 5], [6, 8], [9, 20]]), (True, [[1, 2, 5], [6, 8, 9, 20]])],
)
def test_attention(as_tree, classes):
    seen, attend = 150, lambda *qkv, **how: mx.fast.scaled_dot_product_attention(*qkv, **how)

    def row_among(rows, place):
        queries = noise(1, 6, rows, 32, seed=rows)
        queries[0, :, place] = noise(6, 32)
        # In a chain the hidden keys follow those that it sees. In a tree they come between.
        cut, hidden = (seen - 1, rows - 1) if as_tree else (seen, rows - 1 - place)
        keys, values = (
            mx.concatenate([own[:, :, :cut], noise(1, 1, hidden, 32), own[:, :, cut:]], axis=2)
            for own in (noise(1, 1, seen, 32, seed=seed) for seed in (100, 101))
        )
        key = mx.arange(seen + hidden)
        mask = ((key < cut) | (key >= cut + hidden))[None] if as_tree else "causal"
        return attend(queries, keys, values, scale=0.2, mask=mask)[0, :, place]

    with rounding_by_rows():
        assert_classes(row_among, classes)
