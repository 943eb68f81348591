"""One pick for a batch, against each row picked alone with mlx-lm's own processors."""

from dataclasses import replace
from itertools import accumulate

import mlx.core as mx
import numpy as np
import pytest

from dflash2_mlx import make_logits_processors, make_sampler
from dflash2_mlx.decoding import decoder as cycle
from dflash2_mlx.decoding.settings import Settings
from dflash2_mlx.drafter.lattice import Lattice
from dflash2_mlx.generation import start_alone
from dflash2_mlx.sampling.acceptance import MatchInTurn, choose_rule
from dflash2_mlx.sampling.picking import Request, pick_together
from dflash2_mlx.sampling.processors import reply_penalties
from dflash2_mlx.target.block import Block, Verified, joined_logits
from dflash2_mlx.target.options import CacheOptions
from tests.support.graphs import counted_waits, primitives
from tests.support.tiny import tiny_drafter, tiny_target

VOCAB = 100
TREE = (-1, 0, 1, 0, 2, 3, 1, 4)
SAMPLERS = [
    {"temp": 0},
    {"temp": 0.7, "top_k": 3},
    {"temp": 3, "top_k": 40, "top_p": 0.6},
    {"temp": 4, "top_k": 20, "min_p": 0.8, "min_tokens_to_keep": 4},
    {"temp": 2, "top_k": 80, "min_p": 0.1},
    {"temp": 1.5},
    {"temp": 5, "min_p": 0.3},
    {"temp": 5, "min_p": 0.9, "min_tokens_to_keep": 3},
    {"temp": 2, "top_p": 0.9},
    {"temp": 3, "top_p": 0.3},
    {"temp": 1, "top_k": 9, "xtc_probability": 0.5, "xtc_threshold": 0.02},
]
PROCESSORS = [
    [],
    make_logits_processors({3: 2.0, 5: -np.inf}, 1.4, 3, 0.5, 0, 0.3, 6),
    make_logits_processors({7: 1.0}, 0.7)[::-1] * 2,
    reply_penalties(10, 1.5, 0.4, 0, 2),
    reply_penalties(12, 0.9, None),  # the reply is still empty
]


def requests_for(rules, seed=0, parents=(TREE,), dtype=mx.float32):
    """Blocks of one pass, with tokens from so few that they recur."""
    random = np.random.default_rng(seed)
    shapes = [parents[index % len(parents)] for index in range(len(rules))]
    starts = [0, *accumulate(map(len, shapes))]
    logits = mx.array(2 * random.standard_normal((starts[-1], VOCAB)), dtype)
    requests = []
    for rule, shape, start in zip(rules, shapes, starts, strict=False):
        block = Block.of(1, random.integers(9, size=len(shape) - 1).tolist(), shape)
        block.verified = Verified(logits[start : start + len(shape)], None, logits, start)
        requests.append(Request(rule, random.integers(9, size=12).tolist(), block))
    return requests


@pytest.mark.parametrize(("seed", "dtype"), [(0, mx.float32), (1, mx.bfloat16), (2, mx.float32)])
def test_each_row_gets_the_pick_that_it_gets_alone(seed, dtype):
    rules = [
        choose_rule(make_sampler(**each, seed=n), PROCESSORS[(n + seed) % 5], False)
        for n, each in enumerate(SAMPLERS * 2)
    ]
    requests = requests_for(rules, seed, (TREE, (-1,), (-1, 0, 1, 2)), dtype)
    for _, _, block in requests[2::3]:  # as walks, which have yet to be computed
        block.drafts, block.candidates = block.drafts + 0, block.drafts[:, None]
    for _, _, block in requests[::4]:
        block.allowed = np.random.default_rng(seed).integers(256, size=(block.rows, 16), dtype="u1")
    with counted_waits() as waits:
        together = pick_together(requests)
    assert not waits

    for request, picks in zip(requests, together, strict=True):
        rule, tokens, block = request
        rows, (alone,) = slice(picks.first, picks.first + block.rows), pick_together([request])
        assert picks.tokens[rows].tolist() == alone.tokens.tolist()
        assert mx.array_equal(picks.logits[rows], alone.logits)
        in_turn = MatchInTurn(rule.sampler, rule.processors, rule.noise)
        by_row = [in_turn.pick(tokens, block, row) for row in range(block.rows)]
        assert alone.tokens.tolist() == [each.tokens.item() for each in by_row]
        assert mx.array_equal(alone.logits, mx.concatenate([each.logits for each in by_row]))


def varied(n):
    return make_sampler(0.5 + n / 9, 0.9 + n / 99, (1 + n) / 99, top_k=20 + n, seed=n)


def operations_of(rules):
    return primitives(pick_together(requests_for(rules))).total()


@pytest.mark.parametrize(
    ("rule", "most"),
    [
        (lambda n: choose_rule(None, (), False), 2),
        (lambda n: choose_rule(varied(n), (), False), 110),
        (lambda n: choose_rule(replace(varied(n), top_k=0), (), False), 100),
        (
            lambda n: choose_rule(
                None, make_logits_processors({n: 1}, 1.1, 9 + n, 1, 0, n + 1), False
            ),
            50,
        ),
    ],
    ids=["greedy", "top-k", "all tokens", "processors"],
)
def test_eight_sequences_take_the_operations_of_one(rule, most):
    assert operations_of(list(map(rule, range(8)))) == operations_of([rule(0)]) <= most


def test_greedy_rows_among_sampled_ones_add_a_few_operations():
    rules = [choose_rule(varied(n) if n % 2 else None, (), False) for n in range(8)]
    assert operations_of(rules) <= operations_of(rules[1:2]) + 6


def test_logits_are_joined_by_a_copy_unless_the_blocks_were_one_pass():
    blocks = [each.block for each in requests_for([None] * 3)]
    stranger = requests_for([None] * 3, seed=1)[2].block
    assert joined_logits(blocks) is blocks[0].verified.all_logits
    for others in (blocks[::-1], blocks[:2], [*blocks[:2], stranger]):
        assert mx.array_equal(joined_logits(others), mx.concatenate([b.logits for b in others]))


@pytest.mark.usefixtures("probed_once")
@pytest.mark.parametrize("planned", [(1, None), (4, "tree")], ids=["plain", "tree"])
def test_a_cycle_picks_for_eight_with_the_operations_of_one(monkeypatch, planned):
    decoder, counts, real = cycle.Decoder(tiny_target(), tiny_drafter()), [], cycle.pick

    def counted(batch, blocks):
        picks = real(batch, blocks)
        counts.append(primitives(picks))
        return picks

    monkeypatch.setattr(cycle, "pick", counted)
    for size in (1, 8):
        options = [
            Settings(*planned, sampler=varied(n), processors=PROCESSORS[1]) for n in range(size)
        ]
        batch = [start_alone(decoder, [1], each, CacheOptions()) for each in options]
        for _ in range(2):
            decoder.step(batch)
    assert counts[3].total() <= counts[1].total() + 2  # a lone row spares some reshaping
    assert "Concatenate" not in counts[3]  # which would be a dispatch for each sequence


def test_a_lattice_reaches_the_host_with_no_operation_and_despite_overflow():
    scores = mx.array([[[0.0, 1.0], [np.nan, np.inf]]])
    lattice = Lattice(mx.array([[4, 5]]), scores, mx.array([[1.0, 0.0]]), temperature=0.5)
    assert not primitives(lattice.for_host())
    np.testing.assert_allclose(lattice.on_host()[1], [[[0.2689, 0.7311], [0, 1]]], atol=1e-4)
