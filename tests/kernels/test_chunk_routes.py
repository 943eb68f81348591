"""The choice of ways for a chunk, on a pretended GPU with pretended timings."""

from unittest.mock import Mock

import mlx.core as mx
import pytest
from mlx_lm.models.gated_delta import gated_delta_ops

from dflash2_mlx.kernels import chunk_routes
from dflash2_mlx.kernels.chunk_routes import Packing, can_fuse, rows_to_chunk, rows_to_unpack
from dflash2_mlx.kernels.examples import AttentionShapes
from dflash2_mlx.kernels.gated_delta import DeltaShapes

ATTENTION = AttentionShapes(4, 2, 64, mx.bfloat16)
OFFERS = {
    "unpacked_product": lambda: rows_to_unpack(Packing(64, 128, 64, 4, mx.float32)),
    "chunked_delta": lambda: rows_to_chunk(DeltaShapes(1, 32, 2, 32, mx.float32)),
}


@pytest.fixture(autouse=True)
def pretended_gpu(monkeypatch):
    monkeypatch.setattr(chunk_routes, "on_metal", lambda: True)
    monkeypatch.setattr(chunk_routes, "gated_delta_kernel", gated_delta_ops)


def timed(monkeypatch, shares):
    """The offer takes these shares of the usual way's time, at each of the timed sizes."""
    by_rows = dict(zip(chunk_routes.TIMED_ROWS, shares, strict=True))
    timer = Mock(side_effect=lambda ways, calls, rounds: [by_rows[calls[0][0].shape[1]], 1])
    monkeypatch.setattr(chunk_routes, "best_seconds", timer)
    return timer


@pytest.mark.parametrize("offer", OFFERS)
@pytest.mark.parametrize(
    ("shares", "least"), [((1, 0.94, 0.9), 1024), ((0.5, 0.5, 0.5), 512), ((0.9, 1, 0.99), None)]
)
def test_an_offer_serves_from_where_it_wins_and_is_timed_once(monkeypatch, offer, shares, least):
    timer = timed(monkeypatch, shares)
    assert OFFERS[offer]() == least
    timer.reset_mock()
    assert OFFERS[offer]() == least
    assert not timer.called


@pytest.mark.parametrize("offer", OFFERS)
def test_a_wrong_offer_is_not_used_even_if_it_once_won(monkeypatch, offer):
    timed(monkeypatch, (0.5, 0.5, 0.5))
    assert OFFERS[offer]() == 512
    real = getattr(chunk_routes, offer)
    monkeypatch.setattr(chunk_routes, offer, lambda x, *a, **k: real(1.5 * x, *a, **k))
    assert OFFERS[offer]() is None


def test_a_chunked_delta_must_bear_a_decay_of_zero(monkeypatch):
    def by_logarithms(q, k, v, g, *rest):
        totals = mx.cumsum(mx.log(g), 1)
        return gated_delta_ops(
            q, k, v, mx.exp(totals - mx.cumsum(mx.log(g), 1, inclusive=False)), *rest
        )

    timed(monkeypatch, (0.5, 0.5, 0.5))
    monkeypatch.setattr(chunk_routes, "chunked_delta", by_logarithms)
    assert OFFERS["chunked_delta"]() is None


def test_attention_is_fused_only_if_that_runs_and_is_right(monkeypatch):
    assert can_fuse(ATTENTION) == mx.metal.is_available()
    stock = mx.fast.scaled_dot_product_attention

    def in_float32(*arrays, **options):
        return stock(*(x.astype(mx.float32) for x in arrays), **options).astype(mx.bfloat16)

    monkeypatch.setattr(chunk_routes, "fused_attention", in_float32)
    assert can_fuse(ATTENTION)
    only_causal = Mock(side_effect=lambda *a, **k: in_float32(*a, **k | {"mask": "causal"}))
    monkeypatch.setattr(chunk_routes, "fused_attention", only_causal)
    assert not can_fuse(ATTENTION)
