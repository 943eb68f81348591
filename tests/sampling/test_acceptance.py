import mlx.core as mx
import numpy as np
import pytest

from dflash2_mlx import make_sampler
from dflash2_mlx.sampling.acceptance import Match, Rejection, choose_rule
from dflash2_mlx.sampling.noise import Noise
from dflash2_mlx.sampling.picking import Request, pick_together
from dflash2_mlx.target.block import Block, Verified
from tests.sampling.test_distribution import chi_square_z
from tests.support.soak import sized

P = np.array([0.1, 0.2, 0.3, 0.15, 0.25])
CANDIDATES = mx.array([[2, 0, 1]], mx.uint32)


def first_tokens(q, drafts, top_k=0):
    verified, requests = Verified(mx.log(mx.array([P.tolist()] * 2)), None), []
    for seed, x in enumerate(drafts):
        block = Block(0, mx.array([x], mx.uint32), None, CANDIDATES, mx.array([q]), None, verified)
        requests.append(
            Request(Rejection(make_sampler(1, top_k=top_k), (), Noise(seed)), [0], block)
        )
    picked = zip(requests, pick_together(requests), strict=True)
    return [next(rule.accept(tokens, block, picks)) for (rule, tokens, block), picks in picked]


@pytest.mark.parametrize("top_k", [0, 4])  # the second leaves out the likeliest draft
def test_rejection_keeps_p_and_accepts_all_that_p_and_q_share(top_k):
    q, p = [0.2, 0.7, 0.1], np.append(0, P[1:] / 0.9) if top_k else P
    drafts = np.random.default_rng(1).choice([2, 0, 1], sized(1500, soak=4000), p=q).tolist()
    tokens = first_tokens(q, drafts, top_k)
    assert chi_square_z(np.bincount([token.id for token in tokens]), p) < 3.5
    shared = np.minimum(q, p[[2, 0, 1]]).sum()
    assert np.mean([token.row is not None for token in tokens]) == pytest.approx(shared, abs=0.03)


def test_a_drafter_that_gives_nan_cannot_change_the_distribution():
    tokens = first_tokens([float("nan")] * 3, [1] * sized(500, soak=1500))
    assert chi_square_z(np.bincount([token.id for token in tokens]), P) < 3.5


@pytest.mark.parametrize(
    ("seed", "fixed_walk", "rule"),
    [(None, True, Rejection), (None, False, Match), (1, True, Match)],
)
def test_rejection_serves_only_an_unseeded_walk_of_fixed_size(seed, fixed_walk, rule):
    assert type(choose_rule(make_sampler(1.0, seed=seed), (), fixed_walk)) is rule
