"""What the costs learn from timings, and how rows are shared at those costs."""

from itertools import product

import numpy as np
import pytest

from dflash2_mlx.planning.costs import Costs, DraftWork, PassWork
from dflash2_mlx.planning.sharing import Bid, share_rows

from .machines import MACHINES, Jitter

M4 = MACHINES["M4 Pro"]


def expected(costs, shapes):
    own = sum(
        costs.sequence_seconds(rows - 1, 0 if branches else rows, context)[-1]
        for rows, branches, context in shapes
    )
    return costs.rows_seconds(sum(shape.rows for shape in shapes)) + own


def taught(passes, rounds=8):
    costs = Costs()
    for shapes in passes * rounds:
        costs.learn_pass(shapes, M4.pass_time(shapes))
    return costs


def test_timings_carry_over_to_another_batch_size_and_context():
    seen = product((1, 2, 8), (1, 4, 8), (1000, 20_000))
    costs = taught([[PassWork(rows, False, context)] * count for count, rows, context in seen])
    for unseen in (
        [PassWork(4, False, 60_000)] * 4,
        [PassWork(8, False, 500), PassWork(8, False, 90_000)],
    ):
        assert expected(costs, unseen) == pytest.approx(M4.pass_time(unseen), rel=0.15)


def test_a_cliff_for_trees_at_long_context_is_told_from_chains_and_short_contexts():
    shapes = [PassWork(*each) for each in product((5, 8), (False, True), (1000, 100_000))]
    costs = taught([[shape] for shape in shapes], rounds=20)
    for shape in shapes:
        assert expected(costs, [shape]) == pytest.approx(M4.pass_time([shape]), rel=0.1)


@pytest.mark.parametrize("seed", range(3))
def test_drift_and_stalls_in_a_long_run_of_one_size_do_not_misprice_another(seed):
    plain, wide = [PassWork(1, False, 100)], [PassWork(16, False, 100)]
    costs, jitter = taught([plain, wide], rounds=30), Jitter(seed)
    for cycle in range(300):
        costs.learn_pass(plain, jitter(M4.pass_time(plain)) * (1 + cycle / 300))
    ratio = expected(costs, wide) / expected(costs, plain)
    assert ratio == pytest.approx(M4.pass_time(wide) / M4.pass_time(plain), rel=0.25)


def test_one_long_stall_hardly_moves_a_price():
    shapes = [PassWork(8, False, 100)]
    costs = taught([shapes])
    before = expected(costs, shapes)
    costs.learn_pass(shapes, 30 * M4.pass_time(shapes))
    assert expected(costs, shapes) < 1.1 * before


def test_an_old_timing_of_the_drafter_fades():
    plain = [PassWork(1, False, 100)]
    costs = taught([plain])
    for _ in range(30):
        costs.learn_draft([DraftWork(1, 100)], 5 * M4.pass_time(plain))
        costs.learn_pass(plain, M4.pass_time(plain))

    def draft_in_steps():
        return (
            costs.drafter_seconds + costs.drafter_sequence_seconds(100)
        ) / costs.plain_step_seconds([100])

    assert draft_in_steps() > 4
    for _ in range(3000):
        costs.learn_pass(plain, M4.pass_time(plain))
    assert draft_in_steps() < 1


@pytest.mark.parametrize("seed", range(20))
def test_no_other_way_to_share_the_rows_is_much_faster(seed):
    random, costs = np.random.default_rng(seed), taught([[PassWork(8, False, 0)]])

    def bid():
        drafts = random.integers(0, 3)  # so that every total is one of the sizes, or the most
        tokens = np.cumsum([1, *sorted(random.random(drafts), reverse=True)])
        return Bid(tokens, np.cumsum(random.exponential(15, drafts + 1)))

    def rate(chosen):
        rows = sum(1 + bid.fewest for bid in chosen)
        seconds = 5 + costs.rows_seconds(rows) + sum(bid.seconds.item() for bid in chosen)
        return sum(bid.tokens.item() for bid in chosen) / seconds

    bids = [[bid(), bid()] for _ in range(3)]
    ways = [[bid.exactly(extra) for bid in own for extra in range(len(bid.tokens))] for own in bids]
    chosen, best = share_rows(bids, costs, 5, rate=0.0)
    assert best == pytest.approx(rate(chosen))
    assert best == pytest.approx(max(map(rate, product(*ways))), rel=0.005)
