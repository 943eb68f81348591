"""`auto` on simulated machines. Times are in plain steps."""

import numpy as np
import pytest

from dflash2_mlx.decoding.forecasting import FixedRows
from tests.support.simulation import Machine, synthetic_lattices

TEXT = list(range(1200))  # nothing repeats, so nothing can be copied
CURVES = {
    "flat to 16": lambda rows: 1 + 0.15 * max(rows - 16, 0),
    "a step at 8": lambda rows: 1 + 0.02 * rows + 1.5 * (rows >= 8),
    "linear": lambda rows: rows,
    "gentle": lambda rows: 0.92 + 0.08 * rows,
}


def machine(curve, draft=0.15, noise=0.0, tree_extra=0.0):
    random = np.random.default_rng(0)

    def cost(rows, branches):
        spike = 4 if noise and random.random() < 0.03 else 1
        return (CURVES[curve](rows) + tree_extra * branches) * random.lognormal(0, noise) * spike

    return Machine(cost, lambda depth: draft * (1 + depth / 7) / 2)


def drafter(skill=0.75, text=TEXT):
    return synthetic_lattices(text, skill if callable(skill) else lambda _: skill)


def best_fixed(**options):
    """With hindsight, the best size and shape, or plain decoding."""
    shapes = [((kind,), rows) for kind in (False, True) for rows in (3, 5, 7, 8, 12, 16)]
    rates = [machine(**options).run(TEXT, 10, drafter(), FixedRows, *shape)[0] for shape in shapes]
    return max(1, *rates)


@pytest.mark.parametrize("curve", CURVES)
def test_auto_is_near_the_best_fixed_choice(curve):
    assert machine(curve).run(TEXT, 10, drafter())[0] > 0.95 * best_fixed(curve=curve)


def test_and_with_noisy_timings():
    rate, _ = machine("gentle", noise=0.2).run(TEXT, 10, drafter())
    assert rate > 0.9 * best_fixed(curve="gentle", noise=0.2)


@pytest.mark.parametrize(("curve", "rows"), [("flat to 16", 16), ("a step at 8", 7), ("linear", 1)])
def test_it_settles_on_the_knee(curve, rows):
    _, cycles = machine(curve).run(TEXT, 10, drafter())
    assert np.median([used for _, used, *_ in cycles]) == rows


@pytest.mark.parametrize(("extra", "share"), [(0.0, (0.7, 1)), (1.5, (0, 0.15))])
def test_a_tree_is_used_only_where_it_earns_its_cost(extra, share):
    _, cycles = machine("flat to 16", tree_extra=extra).run(TEXT, 10, drafter())
    assert share[0] <= np.mean([branches for *_, branches, _ in cycles]) <= share[1]


@pytest.mark.parametrize("curve", CURVES)
@pytest.mark.parametrize("draft", [0.15, 0.5])
def test_a_useless_drafter_costs_little(curve, draft):
    rate, _ = machine(curve, draft).run(TEXT[:400], 10, drafter(0))
    assert rate * CURVES[curve](1) > 0.95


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
