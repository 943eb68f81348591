import mlx.core as mx
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dflash2_mlx.drafter.context import ContextCache, LayerContext
from tests.support.drafting import hidden_rows
from tests.support.tiny import tiny_drafter


@given(
    window=st.none() | st.integers(2, 300),
    calls=st.lists(st.tuples(st.integers(1, 400), st.integers(0, 9)), max_size=8),
)
def test_a_block_sees_the_window_and_no_earlier_block(window, calls):
    cache, stored = LayerContext(window), []
    for count, block_rows in calls:
        new = list(range(len(stored), len(stored) + count))
        stored += new
        rows = mx.array(new + [-1] * block_rows).reshape(1, 1, -1, 1)
        keys, values, *_ = cache.append(rows, -rows, block_rows)

        expected = (stored[-(window - 1) :] if window else stored) + [-1] * block_rows
        assert keys.flatten().tolist() == (-values).flatten().tolist() == expected


def test_sliding_layers_stay_bounded():
    drafter = tiny_drafter()
    context, sizes = ContextCache(drafter.config.windows), set()
    for _ in range(300):
        mx.eval(hidden_rows(drafter, mx.ones((4, 64)), mx.ones((4, 192)), context))
        sizes |= {array.shape[2] for array in context.arrays}
    assert context.position == 1200
    assert max(sizes) <= 15 + 4 + 256


@pytest.mark.parametrize(
    "kinds", [["sliding_attention"] * 2, ["sliding_attention", "full_attention"]]
)
@pytest.mark.parametrize("chunk", [1, 9, 40])
def test_chunks_give_the_same_block_as_one_piece(kinds, chunk):
    drafter = tiny_drafter(layer_types=kinds)
    features = mx.random.normal((101, 192), key=mx.random.key(0))
    block = mx.random.normal((6, 64), key=mx.random.key(1))
    whole = hidden_rows(drafter, block, features)

    context = ContextCache(drafter.config.windows)
    for start in range(0, 100, chunk):
        end = min(start + chunk, 100)
        drafter.read(features[start:end], context, upcoming=100 - end)
    np.testing.assert_allclose(
        hidden_rows(drafter, block, features[100:], context), whole, atol=1e-4
    )


def test_rows_that_no_block_will_see_are_not_projected():
    drafter = tiny_drafter()
    context = ContextCache(drafter.config.windows)
    drafter.read(mx.ones((50, 192)), context, upcoming=15)
    assert (context.position, context.arrays) == (50, [])


@pytest.mark.parametrize("context_rows", [3, 40])
@pytest.mark.parametrize(("is_causal", "sees_ahead"), [(False, True), (True, False), (None, False)])
def test_a_causal_block_does_not_see_ahead(is_causal, sees_ahead, context_rows):
    drafter = tiny_drafter(is_causal=is_causal)
    features = mx.random.normal((context_rows, 192), key=mx.random.key(0))
    block = mx.random.normal((6, 64), key=mx.random.key(1))
    long, short = (hidden_rows(drafter, rows, features) for rows in (block, block[:4]))
    assert mx.allclose(long[:3], short, atol=1e-4).item() != sees_ahead
