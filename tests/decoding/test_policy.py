"""`auto` on simulated machines. Times are in plain steps."""

import numpy as np
import pytest

from dflash2_mlx.decoding.auto import Auto
from dflash2_mlx.decoding.costs import Costs
from dflash2_mlx.decoding.forecasting import FixedRows
from dflash2_mlx.sampling.proposal import Proposal
from tests.support.simulation import Machine, synthetic_lattices

TEXT = list(range(1200))  # nothing repeats, so nothing can be copied
CURVES = {
    "flat to 16": lambda rows: 1 + 0.15 * max(rows - 16, 0),
    "a step at 8": lambda rows: 1 + 0.02 * rows + 1.5 * (rows >= 8),
    "linear": lambda rows: rows,
    "gentle": lambda rows: 0.92 + 0.08 * rows,
    "tiles of 4": lambda rows: 1 if rows == 1 else 0.9 + 0.06 * rows + 0.3 * (rows % 4 > 0),
}


def machine(curve, draft=0.15, noise=0.0, tree_extra=0.0):
    random = np.random.default_rng(0)

    def cost(rows, branches):
        spike = 4 if noise and random.random() < 0.03 else 1
        return (CURVES[curve](rows) + tree_extra * branches) * random.lognormal(0, noise) * spike

    return Machine(cost, lambda depth: draft * (1 + depth / 7) / 2)


def drafter(skill=0.75, text=TEXT):
    return synthetic_lattices(text, skill if callable(skill) else lambda _: skill)


def over_best_fixed(**options):
    """Against the best size and shape with hindsight, or plain decoding. One text is too noisy."""

    def rate(*plan, seeds=range(3)):
        drafters = (synthetic_lattices(TEXT, lambda _: 0.75, seed) for seed in seeds)
        return np.mean([machine(**options).run(TEXT, 10, each, *plan)[0] for each in drafters])

    plans = [(FixedRows, (kind,), rows) for kind in (False, True) for rows in (3, 5, 7, 8, 12, 16)]
    best = max(plans, key=lambda plan: rate(*plan, seeds=[0]))
    return rate() / max(1, rate(*best))


@pytest.mark.parametrize("curve", CURVES)
def test_auto_is_near_the_best_fixed_choice(curve):
    assert over_best_fixed(curve=curve) > 0.95


def test_and_with_noisy_timings():
    assert over_best_fixed(curve="gentle", noise=0.2) > 0.9


@pytest.mark.parametrize(("curve", "rows"), [("flat to 16", 16), ("a step at 8", 7), ("linear", 1)])
def test_it_settles_on_the_knee(curve, rows):
    _, cycles = machine(curve).run(TEXT, 10, drafter())
    assert np.median([used for _, used, *_ in cycles]) == rows


def test_it_prefers_sizes_that_cost_less_than_smaller_ones():
    _, cycles = machine("tiles of 4").run(TEXT, 10, drafter())
    assert np.mean([rows % 4 == 0 for at, rows, *_ in cycles if at > 200]) > 0.9


def test_a_machine_whose_speed_drifts_gets_the_sizes_of_a_steady_one():
    def share_in_tiles(seed):
        steady, simulated = machine("tiles of 4"), machine("tiles of 4")

        def drifting(cost):
            return lambda *shape: cost(*shape) * 1.4 ** np.sin(simulated.now / 25 + seed)

        simulated.cost, simulated.draft_cost = drifting(steady.cost), drifting(steady.draft_cost)
        _, cycles = simulated.run(TEXT, 10, drafter())
        return np.mean([rows % 4 == 0 for at, rows, *_ in cycles if at > 200])

    assert min(map(share_in_tiles, range(6))) > 0.85


@pytest.mark.parametrize(("extra", "share"), [(0.0, (0.7, 1)), (1.5, (0, 0.15))])
def test_a_tree_is_used_only_where_it_earns_its_cost(extra, share):
    _, cycles = machine("flat to 16", tree_extra=extra).run(TEXT, 10, drafter())
    assert share[0] <= np.mean([branches for *_, branches, _ in cycles]) <= share[1]


@pytest.mark.parametrize("curve", CURVES)
@pytest.mark.parametrize("draft", [0.15, 0.5])
def test_a_useless_drafter_costs_little(curve, draft):
    rate, _ = machine(curve, draft).run(TEXT[:400], 10, drafter(0))
    assert rate * CURVES[curve](1) > 0.95


@pytest.mark.parametrize(("draft", "least"), [(0.3, 0.97), (1.7, 0.95)])
def test_even_the_first_reply_loses_little_where_rows_are_dear(draft, least):
    assert machine("linear", draft).run(TEXT[:138], 10, drafter(0.5))[0] > least


def test_bad_luck_cannot_keep_a_reply_far_behind_plain_decoding():
    simulated, text = machine("gentle", 0.55), TEXT[:138]
    lattices = [synthetic_lattices(text, lambda _: 0.38, seed) for seed in range(25)]
    assert min(simulated.run(text, 10, each)[0] for each in lattices) > 0.95


def test_kernels_that_are_built_on_first_use_do_not_end_drafting():
    built, steady = set(), machine("flat to 16")

    def with_build(cost, seconds):
        def first_use_is_slow(*shape):
            extra = seconds * (shape not in built)
            built.add(shape)
            return cost(*shape) + extra

        return first_use_is_slow

    cold = Machine(with_build(steady.cost, 3), with_build(steady.draft_cost, 10))
    _, cycles = cold.run(TEXT, 10, drafter())
    assert np.mean([drafted for at, *_, drafted in cycles if at > 70]) > 0.9
    assert np.median([rows for at, rows, *_ in cycles if at > 900]) >= 12


def test_two_stalled_drafts_do_not_end_drafting_for_later_replies():
    simulated, stalls = machine("flat to 16"), [10, 10]
    simulated.draft_cost = lambda _: stalls.pop() if stalls else 0.15
    assert [simulated.run(TEXT[:310], 10, drafter())[0] for _ in range(8)][-1] > 2


def test_occasional_slow_passes_do_not_make_an_unused_size_look_dear():
    costs, random = Costs(), np.random.default_rng(0)

    def record(rows, seconds, times):
        for _ in range(times):
            slow = 1.5 if random.random() < 0.1 else 1
            costs.record_pass(rows, False, seconds * slow * random.lognormal(0, 0.02))

    record(8, 1.5, 25)
    record(1, 1.0, 450)
    assert costs.curve([8], False)[8] / costs.plain == pytest.approx(1.5, rel=0.1)


def test_long_drafting_at_a_changing_pace_does_not_misprice_the_plain_step():
    def draft_over_plain(seed):
        costs, random, pace = Costs(), np.random.default_rng(seed), 1.0
        for _ in range(3):
            costs.record_pass(1, False, 1.0)
        for cycle in range(400):
            noise = random.lognormal(0, 0.1 * (cycle >= 3), 3)
            pace = pace**0.9 * noise[0]
            costs.record_draft(7, 0.5 * pace * noise[1])
            costs.record_pass(8, False, 1.5 * pace * noise[2])
        return (costs.draft(7) + costs.curve([8], False)[8]) / costs.plain

    assert list(map(draft_over_plain, range(10))) == pytest.approx([2] * 10, rel=0.08)


def test_slow_first_steps_do_not_hide_for_long_that_drafting_loses():
    simulated, slow = machine("gentle", 1.3), [1.5] * 3
    steady = simulated.cost
    simulated.cost = lambda rows, tree: slow.pop() if slow and rows == 1 else steady(rows, tree)
    _, cycles = simulated.run(TEXT[:600], 10, drafter(0.5))
    assert np.mean([drafted for at, *_, drafted in cycles if at > 300]) < 0.2


def test_an_old_timing_of_the_drafter_lapses():
    costs = Costs()
    for _ in range(3):
        costs.record_draft(7, 50.0)
    assert costs.draft(7) == 50
    for _ in range(501):
        costs.record_pass(1, False, 1.0)
    assert costs.draft(7) == 0


@pytest.mark.parametrize(
    ("seconds", "pipelined"), [([None] * 3 + [1.0], True), ([None] * 4, False)]
)
def test_only_a_caller_too_slow_for_any_timing_ends_pipelining(seconds, pipelined):
    plan, tokens = Auto(machine("gentle"), (False,)), [0]
    for each in seconds * 2:
        tokens.append(len(tokens))
        plan.learn(tokens, tokens[-1:], Proposal.certain([]), each)
    assert plan.rests(tokens) == pipelined


def test_a_callers_cache_counts_as_context():
    simulated = machine("flat to 16")
    simulated.start = 50_000
    simulated.run(TEXT[:100], 10, drafter())
    assert simulated.experience.costs_at(50_000).knows_plain
    assert not simulated.experience.costs_at(100).knows_plain


def test_drafting_stops_and_resumes_with_the_text():
    _, cycles = machine("gentle", 0.4).run(TEXT, 10, drafter(lambda at: 0.8 * (not 200 < at < 700)))

    def share_drafted(start, end):
        return np.mean([drafted for at, *_, drafted in cycles if start <= at < end])

    assert share_drafted(50, 200) > 0.9 > 0.15 > share_drafted(300, 700)
    assert share_drafted(850, 1200) > 0.9


def test_what_was_measured_carries_over():
    simulated = machine("flat to 16")
    first, second = (simulated.run(TEXT[:100], 10, drafter())[1] for _ in range(2))
    assert first[0][1] == 1
    assert second[0][1] > 8


def test_a_long_copy_takes_32_rows_and_more_without_the_drafter():
    text = TEXT[:600] * 2
    _, cycles = machine("gentle", 0.4).run(text, 600, drafter(0.3, text))
    late = [cycle for cycle in cycles if 850 < cycle[0] < 1130]
    assert min(rows for _, rows, *_ in late) >= 32
    assert np.mean([drafted for *_, drafted in late]) < 0.5


@pytest.mark.parametrize(("skill", "goes_deep"), [(0.99, True), (0.5, False)])
def test_it_drafts_past_the_trained_size_where_that_pays(skill, goes_deep):
    _, cycles = machine("flat to 16").run(TEXT, 10, drafter(skill))
    emitted = np.diff([at for at, *_ in cycles])
    assert (np.mean(emitted > 8) > 0.03) == goes_deep
