"""The digest of weights."""

import mlx.core as mx
import mlx.nn as nn
import pytest

from dflash2_mlx.system.digest import arrays_digest, weights_digest


@pytest.mark.parametrize("dtype", [mx.float32, mx.bfloat16, mx.float16])
def test_changes_that_keep_every_sum_change_the_digest(dtype):
    square = mx.array([[1, 2, 3, 4], [2, 1, 4, 3], [3, 4, 1, 2], [4, 3, 2, 1]], dtype)
    others = [square, -square, square[::-1], square.reshape(2, 8), square.view(mx.uint8)]
    others += [square[0, 0], square[:0]]
    digests = {arrays_digest({"a": each}) for each in others} | {arrays_digest({"b": square})}
    assert len(digests) == len(others) + 1


def test_only_the_values_count_and_not_where_they_lie():
    layer = nn.Linear(4, 6)
    before = weights_digest(layer)
    layer.weight = mx.contiguous(layer.weight.T).T
    assert weights_digest(layer) == before
    layer.bias[5] += 1e-6
    assert weights_digest(layer) != before


def test_no_weight_is_copied():
    mx.eval(weight := mx.ones((1024, 1024), mx.bfloat16) + 1)
    mx.reset_peak_memory()
    before = mx.get_active_memory()
    arrays_digest({"weight": weight})
    assert mx.get_peak_memory() - before < weight.nbytes / 10
