import mlx.core as mx
import numpy as np
import pytest

from dflash2_mlx import make_sampler
from dflash2_mlx.sampling.acceptance import Match, Rejection, choose_rule
from dflash2_mlx.sampling.noise import Noise
from dflash2_mlx.target.block import Block, Verified
from tests.sampling.test_distribution import chi_square_z
from tests.support.soak import sized

P = np.array([0.1, 0.2, 0.3, 0.15, 0.25])
CANDIDATES = mx.array([[2, 0, 1]], mx.uint32)


def first_tokens(q, drafts):
    rule = Rejection(make_sampler(1.0), (), Noise(0))
    verified = Verified(mx.log(mx.array([P.tolist()] * 2)), None)
    blocks = (
        Block(0, mx.array([x], mx.uint32), None, CANDIDATES, mx.array([q]), verified=verified)
        for x in drafts
    )
    return [next(rule.accept([0], block, rule.pick([0], block))) for block in blocks]


def test_rejection_keeps_p_and_accepts_all_that_p_and_q_share():
    q = [0.2, 0.7, 0.1]
    tokens = first_tokens(
        q, np.random.default_rng(1).choice([2, 0, 1], sized(1500, soak=4000), p=q).tolist()
    )
    assert chi_square_z(np.bincount([token.id for token in tokens]), P) < 3.5
    assert np.mean([token.row is not None for token in tokens]) == pytest.approx(0.4, abs=0.03)


def test_a_drafter_that_gives_nan_cannot_change_the_distribution():
    tokens = first_tokens([float("nan")] * 3, [1] * sized(500, soak=1500))
    assert chi_square_z(np.bincount([token.id for token in tokens]), P) < 3.5


@pytest.mark.parametrize(
    ("seed", "fixed_walk", "rule"),
    [(None, True, Rejection), (None, False, Match), (1, True, Match)],
)
def test_rejection_serves_only_an_unseeded_walk_of_fixed_size(seed, fixed_walk, rule):
    assert type(choose_rule(make_sampler(1.0, seed=seed), (), fixed_walk)) is rule
