"""Classes of row counts are read from the bits, even where only the order of a sum differs."""

from bisect import bisect_left
from unittest.mock import Mock

import mlx.core as mx
import numpy as np
import pytest

from dflash2_mlx.kernels.row_classes import best_class, cancelling_examples, in_class, stored_class

WIDTH = 512


def noise(*shape, dtype=mx.bfloat16):
    return mx.array(np.random.default_rng(0).standard_normal(shape), dtype)


def in_lanes(outputs, lanes_of, dtype=mx.bfloat16):
    """A product that adds up in float32: in `lanes_of(rows, place)` runs, and then over those."""
    weight = np.array((noise(outputs, WIDTH, dtype=dtype) / 16).astype(mx.float32))

    def product(x):
        answers = []
        for place, row in enumerate(np.array(x[0].astype(mx.float32))):
            terms = (weight * row).reshape(outputs, -1, lanes_of(x.shape[1], place))
            answers.append(terms.cumsum(1)[:, -1].cumsum(1)[:, -1])
        return mx.array(np.array(answers), dtype)[None]

    return product


def by_rows(*ends):
    return lambda rows, _: 32 >> bisect_left(ends, rows)


def class_of(product, dtype=mx.bfloat16):
    return best_class(product, cancelling_examples(product, WIDTH, dtype))


@pytest.mark.parametrize(("outputs", "dtype"), [(1, mx.bfloat16), (48, mx.float16)])
def test_another_order_of_a_gates_sums_is_found(outputs, dtype):
    gate = in_lanes(outputs, by_rows(1, 3, 12), dtype)
    assert class_of(gate, dtype) == tuple(range(4, 13))


def test_plain_noise_would_miss_it():
    gate = in_lanes(48, by_rows(1, 3, 12))
    examples = [(row[None, None],) for row in noise(4, WIDTH)[::-1] * 1.3]
    assert best_class(gate, examples) == tuple(range(1, 17))


@pytest.mark.parametrize(
    ("lanes_of", "expected"),
    [
        (by_rows(15), range(1, 16)),
        (by_rows(3, 9, 10), range(11, 17)),  # as many of the usual counts as 4 to 9 has
        # Tiles of four rows, and another way for those that are left over.
        (lambda rows, place: 32 if place < rows - rows % 4 else 8, range(4, 17, 4)),
        (lambda _, place: 8 if place else 32, [1]),
    ],
)
def test_the_choice_of_a_class(lanes_of, expected):
    assert class_of(in_lanes(8, lanes_of)) == tuple(expected)


@pytest.mark.parametrize(
    ("leading", "calls"), [((1, 8), [8]), ((5,), [8]), ((1, 17), [8, 8, 4]), ((1, 3, 4), [8, 4])]
)
def test_rows_are_padded_and_sliced_into_a_class(leading, calls):
    product = Mock(side_effect=lambda x, ids: (2 * x[..., None], ids + 1))
    x, ids = noise(*leading, 6), mx.arange(2 * np.prod(leading).item()).reshape(*leading, 2)
    doubled, following = in_class((4, 8), product, x, ids)
    assert [call.args[0].shape[1] for call in product.mock_calls] == calls
    assert mx.array_equal(doubled, 2 * x[..., None]) and mx.array_equal(following, ids + 1)


def test_a_class_is_stored_for_its_product_and_the_devices_settings(monkeypatch):
    assert stored_class("a gate", lambda: (4, 8)) == stored_class("a gate", Mock()) == (4, 8)
    assert stored_class("a head", lambda: (2,)) == (2,)
    monkeypatch.setenv("MLX_ENABLE_TF32", "another value")
    assert stored_class("a gate", lambda: (3,)) == (3,)
