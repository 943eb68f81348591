"""What the planner promises the decoder, for every kind of bidder."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dflash2_mlx.planning.bidders import Claim
from dflash2_mlx.planning.planner import Planner
from dflash2_mlx.planning.ranking import NO_DRAFTS
from dflash2_mlx.proposers.lattice import HostLattice
from dflash2_mlx.proposers.protocol import Depths
from dflash2_mlx.target.block import Block

from .machines import MACHINES, Jitter, Machine
from .replies import copies_after, recorded
from .serving import Request, Server

KINDS = [
    *(("auto", proposal) for proposal in ("walk", "tree", "auto", "copy")),
    *((1, "walk"), (1, "copy"), (5, "walk"), (9, "tree"), (64, "tree"), (6, "auto"), (256, "copy")),
]
NO_MATCH, LOOP = copies_after([1, 2, 3]), copies_after([1, 2, 3] * 30)


def step_plainly(planner, bidder, seconds):
    plan = planner.plan([Claim(bidder, 10, 0, NO_MATCH)])
    plan.learn([Block.of(3)], [[4]], None, seconds)
    return plan


def depths_of(drafts):
    depths = [0]
    for parent in drafts.parents:
        depths.append(depths[parent] + 1)  # fails unless parents come first
    return depths


@given(
    st.lists(st.sampled_from(KINDS), min_size=1, max_size=6), st.booleans(), st.integers(0, 10**6)
)
def test_any_batch_gets_drafts_within_its_limits(kinds, takes_trees, seed):
    random, planner = np.random.default_rng(seed), Planner(Depths((7,)), takes_trees)
    bidders = [planner.new_bidder(*kind, "hidden") for kind in kinds]

    def garbage(depth):
        k = random.integers(1, 17)
        numbers = random.choice([-1, 0, 0, 0.01, 0.6, 1, 7], (depth, k, k))
        return HostLattice(random.integers(0, 20, (depth, k)).tolist(), numbers)

    for _ in range(4):
        claims = [
            Claim(bidder, 50, int(random.choice([0, 1, 3, 500])), None)._replace(
                copies=[NO_MATCH, LOOP][random.integers(2)] if bidder.needs_copies else None
            )
            for bidder in bidders
        ]
        plan = planner.plan(claims)
        chosen = plan.choose(
            [
                garbage(depth) if depth and bidder.needs_copies else None
                for bidder, depth in zip(bidders, plan.depths, strict=True)
            ]
        )
        for (size, proposal), claim, depth, drafts in zip(
            kinds, claims, plan.depths, chosen, strict=True
        ):
            assert len(drafts.tokens) < (64 if size == "auto" else size)
            assert max(depths_of(drafts)) <= claim.deepest
            if proposal in ("walk", "copy") or not takes_trees:
                assert drafts.as_block(0).parents is None
            if proposal == "copy" or not claim.deepest:
                assert depth == 0
            elif size != "auto" and proposal == "walk":
                assert (depth, drafts.tokens) == (min(size - 1, claim.deepest), [])
            elif size != "auto":
                assert depth == 7
            if plan.may_pipeline:
                assert (depth, drafts.tokens) == (0, [])
        blocks = [each.as_block(0) for each in chosen]
        emitted = [each.tokens[: random.integers(3)] for each in chosen]
        draft_seconds = random.choice([0, 1e-3, 5]) if any(plan.depths) else None
        plan.learn(blocks, emitted, draft_seconds, random.choice([0, 1e-3, 0.1, 50]))


def test_auto_neither_drafts_nor_pipelines_until_a_plain_step_has_been_timed():
    planner = Planner(Depths((7,)), True)
    drafted, copied = (
        planner.new_bidder("auto", "auto", "greedy"),
        planner.new_bidder("auto", "copy", "greedy"),
    )
    assert not any(step_plainly(planner, copied, None).may_pipeline for _ in range(5))
    assert planner.plan([Claim(drafted, 10, 99, NO_MATCH)]).depths == [0]
    step_plainly(planner, copied, 0.1)
    assert step_plainly(planner, copied, None).may_pipeline
    assert planner.plan([Claim(drafted, 10, 99, NO_MATCH)]).depths == [7]


def test_a_pipelined_run_ends_when_drafts_would_pay_though_none_may_be_taken_yet():
    planner = Planner(Depths(), False)
    bidder = planner.new_bidder("auto", "copy", "greedy")
    step_plainly(planner, bidder, 0.1)
    plan = planner.plan([Claim(bidder, 90, 0, LOOP)])
    assert (plan.may_pipeline, plan.choose([None])) == (False, [NO_DRAFTS])


@pytest.mark.parametrize(
    ("kind", "needs_copies", "may_pipeline"),
    [((1, "walk"), False, True), ((4, "walk"), False, False), ((4, "tree"), True, False)],
)
def test_fixed_sizes_need_no_timing(kind, needs_copies, may_pipeline):
    planner = Planner(Depths((7,)), True)
    bidder = planner.new_bidder(*kind, "greedy")
    assert (bidder.needs_copies, step_plainly(planner, bidder, None).may_pipeline) == (
        needs_copies,
        may_pipeline,
    )


def test_a_fixed_copy_fills_its_block_whenever_there_is_a_match():
    planner = Planner(Depths(), False)
    bidder = planner.new_bidder(256, "copy", "greedy")
    plan = planner.plan([Claim(bidder, 90, 999, LOOP)] * 2)
    blocks = [each.as_block(3) for each in plan.choose([None] * 2)]
    assert [(each.drafts.tolist(), each.parents) for each in blocks] == [([1, 2, 3] * 85, None)] * 2
    assert planner.plan([Claim(bidder, 90, 999, NO_MATCH)]).may_pipeline


def test_a_fixed_tree_drafts_alike_whatever_the_planner_has_seen():
    tree = Request(recorded("code", 0), 12, "tree")
    fresh, used = Server(MACHINES["M5 Pro"]), Server(MACHINES["experts"], Jitter(0))
    used.serve([Request(recorded("chat", 0)), tree])
    cycles = fresh.serve([tree])
    assert used.serve([tree]) == cycles
    assert {cycle.shapes[0].rows for cycle in cycles[1:-1]} == {12}


def test_a_fixed_walks_rows_count_in_the_pass():
    server = Server(MACHINES["M5 Pro"])
    server.serve([Request(recorded("code", number % 4)) for number in range(4)], at_once=2)
    walk, auto = Request(recorded("chat", 0), 5, "walk"), Request(recorded("code", 2))
    cycles = server.serve([walk, auto], at_once=2)
    together = [cycle.shapes for cycle in cycles[1:] if len(cycle.shapes) == 2]
    assert np.mean([(first.rows + second.rows) % 4 == 0 for first, second in together]) > 0.8


def test_the_rows_of_a_pass_are_bounded():
    reply = recorded("editing", 0)
    free_rows = Machine(lambda rows: 10, draft=1)
    cycles = Server(free_rows).serve([Request(reply)] * 8, at_once=8)
    assert max(sum(shape.rows for shape in cycle.shapes) for cycle in cycles) == 256
