"""How `auto` behaves on made-up machines and drafters. Times are in plain steps."""

from collections import Counter
from dataclasses import replace
from functools import cache
from unittest.mock import patch

import numpy as np
import pytest

from dflash2_mlx.planning.planner import Plan

from .machines import MACHINES, Jitter, Machine
from .replies import UNIQUE, made_up, recorded, with_useless_drafter
from .serving import Request, Server, rate

TEXT = list(range(600))  # nothing repeats, so nothing can be copied
FLAT_TO_16 = Machine(lambda rows: 1 + 0.15 * max(rows - 16, 0), draft=0.15)
GENTLE = Machine(lambda rows: 0.92 + 0.08 * rows, draft=0.4)
LINEAR = Machine(lambda rows: rows, draft=0.15)
STEP_AT_8 = Machine(lambda rows: 1 + 0.02 * rows + 1.5 * (rows >= 8), draft=0.15)
TILES_OF_4 = Machine(lambda rows: 0.9 + 0.06 * rows + 0.3 * (rows > 1 and rows % 4 > 0), draft=0.15)


@cache
def request(skill=0.75, length=600):
    return Request(made_up(TEXT[:length], skill))


def shapes(cycles, start=0, end=10**6):
    return [cycle.shapes[0] for cycle in cycles if start <= cycle.positions[0] < end]


def share_drafted(cycles, start=0, end=10**6):
    return np.mean([bool(cycle.drafted) for cycle in cycles if start <= cycle.positions[0] < end])


@pytest.mark.parametrize(("machine", "rows"), [(FLAT_TO_16, 16), (STEP_AT_8, 7), (LINEAR, 1)])
def test_it_settles_on_the_knee(machine, rows):
    cycles = Server(machine).serve([request()])
    assert np.median([shape.rows for shape in shapes(cycles, 200)]) == rows


def test_an_exact_reply_fills_the_rows_that_it_pays_for_anyway():
    ordinary, exact = (
        Server(LINEAR).serve([request(length=300)._replace(exact=each)]) for each in (False, True)
    )
    assert np.median([shape.rows for shape in shapes(ordinary, 100)]) == 1
    assert np.median([shape.rows for shape in shapes(exact, 100)]) == 4


def test_an_exact_reply_is_about_as_fast_on_a_mac():
    for machine in (MACHINES["M4 Pro"], MACHINES["M5 Pro"]):
        asked = Request(recorded("code", 2))
        ordinary, exact = (
            Server(machine).serve([asked._replace(exact=e)] * 3) for e in (False, True)
        )
        assert rate(exact, machine.exact) > 0.95 * rate(ordinary, machine)


def test_exact_passes_and_others_teach_their_own_costs_alone():
    server = Server(LINEAR)
    server.serve([request(length=100)])
    ordinary = server.planner.measured()
    assert server.exact_planner.measured() == Server(LINEAR).planner.measured()
    # With an exact reply in the batch, the other one bids at its prices too.
    with patch.object(server.planner.costs, "sequence_seconds", side_effect=AssertionError):
        both = server.serve([request(length=300)._replace(exact=True), request(length=100)], 2)
    assert np.median([cycle.shapes[1].rows for cycle in both if len(cycle.shapes) == 2]) > 1
    assert server.planner.measured() == ordinary
    exact = server.exact_planner.measured()
    server.serve([request(length=100)])
    assert server.exact_planner.measured() == exact


def test_a_step_that_was_started_beside_an_exact_reply_is_not_timed(monkeypatch):
    server, timed = Server(LINEAR), []
    server.serve([request(length=100)])
    monkeypatch.setattr(server.planner.costs, "learn_pass", lambda _, time: timed.append(time))
    copying = request(length=100)._replace(proposal="copy")
    batch = [server._start(copying._replace(exact=each)) for each in (False, True)]
    while not batch[0].started_block:
        server._step(batch)
    for _ in range(4):  # the exact reply has been given up
        server._step(batch[:1])
    assert timed and max(timed) < 0.002  # in seconds; an exact pass takes 0.004


def test_a_planner_that_resumes_makes_no_trials():
    earlier, restarted = Server(FLAT_TO_16), Server(FLAT_TO_16)
    cold = earlier.serve([request(length=200)])
    restarted.planner.resume(earlier.planner.measured())
    warm = restarted.serve([request(length=200)])
    # The first token always comes from a single row.
    assert [shape.rows for shape in shapes(cold)[1:3]] == [1, 4]
    assert min(shape.rows for shape in shapes(warm, 1, 180)) >= 12


def test_what_is_stored_includes_the_last_cycles_timing():
    server = Server(FLAT_TO_16)
    server.serve([request(length=200)])
    assert server.planner.pending_updates
    server.planner.measured()
    assert not server.planner.pending_updates


def test_a_drafter_that_keeps_paying_starts_before_the_bids_are_compared(monkeypatch):
    early, real = [], Plan._choose_passes

    def choose_passes(plan):
        early.append(not hasattr(plan, "depths"))
        return real(plan)

    monkeypatch.setattr(Plan, "_choose_passes", choose_passes)
    cycles = Server(FLAT_TO_16).serve([request()])
    assert len(early) == len(cycles)
    assert np.mean(early[20:]) < 0.2


@pytest.mark.parametrize("drift", [1.0, 1.4])
def test_it_prefers_sizes_that_cost_less_than_smaller_ones_even_as_the_speed_drifts(drift):
    paces = (drift ** np.sin(timing / 25) for timing in range(10**6))
    cycles = Server(TILES_OF_4, lambda time: time * next(paces)).serve([request()])
    assert np.mean([shape.rows % 4 == 0 for shape in shapes(cycles, 200)]) > 0.85


@pytest.mark.parametrize(("extra", "least", "most"), [(0.0, 0.7, 1), (1.5, 0, 0.15)])
def test_a_tree_is_used_only_where_it_earns_its_cost(extra, least, most):
    cycles = Server(replace(FLAT_TO_16, tree=extra)).serve([request()])
    assert least <= np.mean([shape.branches for shape in shapes(cycles, 200)]) <= most


def test_in_one_batch_only_the_long_context_keeps_off_the_attention_cliff():
    pair = [Request(recorded("code", 0)), Request(recorded("code", 0), context=100_000)]
    cycles = Server(MACHINES["M5 Pro"]).serve(pair * 6, at_once=2)
    late = [shape for cycle in cycles[len(cycles) // 2 :] for shape in cycle.shapes]

    def share_past_the_cliff(is_long):
        own = [shape for shape in late if (shape.context > 50_000) == is_long]
        return np.mean([shape.rows > (5 if shape.branches else 8) for shape in own])

    assert share_past_the_cliff(is_long=True) < 0.1 < 0.3 < share_past_the_cliff(is_long=False)


def test_rows_go_to_the_sequence_that_drafts_well():
    cycles = Server(GENTLE).serve([request(0.9), request(0.3)], at_once=2)
    together = [[shape.rows for shape in each.shapes] for each in cycles if len(each.shapes) == 2]
    good, poor = np.mean(together, axis=0)
    assert good > 1.5 * poor


@pytest.mark.parametrize("machine", [FLAT_TO_16, GENTLE, LINEAR])
def test_a_useless_drafter_costs_little(machine):
    cycles = Server(machine).serve([Request(with_useless_drafter(request().reply))])
    assert rate(cycles, machine) > 0.97


@pytest.mark.parametrize("slow_plain_steps", [1, 2])  # the first token's pass is never timed
def test_kernels_that_are_built_on_first_use_do_not_end_drafting(slow_plain_steps):
    machine, runs = Machine(lambda rows: 1 + rows / 100, draft=0.15), Counter()

    def noise(time):
        runs[time] += 1  # each size has a time of its own, and so has the draft
        is_slow = runs[time] <= (slow_plain_steps if time == machine.weights(1) else 1)
        return time + (10 if time < 1 else 3) if is_slow else time

    cycles = Server(machine, noise).serve([request()] * 2)
    assert share_drafted(cycles, 70) > 0.9
    assert np.median([cycle.shapes[0].rows for cycle in cycles[-40:]]) >= 8


@pytest.mark.parametrize("stall", [1, 2, 4, 30])
def test_a_first_draft_that_stalls_does_not_put_drafting_off(stall):
    stalls = [stall]
    server = Server(FLAT_TO_16, lambda time: stalls.pop() if stalls and time < 1 else time)
    assert share_drafted(server.serve([request(length=100)]), 10) > 0.9


@pytest.mark.parametrize(
    ("stamina", "knows", "least", "most"),
    [(0.99, True, 0.7, 1), (0, True, 0, 0.2), (0, False, 0, 0.2)],
)
def test_it_finds_out_whether_two_blocks_pay(stamina, knows, least, most):
    reply = replace(made_up(TEXT, 0.97), stamina=stamina, knows_its_limit=knows)
    machine = Machine(lambda rows: 1 + 0.02 * rows, draft=0.5)
    cycles = Server(machine).serve([Request(reply)] * 3)
    sizes = [each.size for cycle in cycles[len(cycles) // 3 :] for each in cycle.drafted]
    assert least <= np.mean([size == 2 for size in sizes]) <= most


def test_a_batch_drafts_half_blocks_where_the_drafters_rows_are_dear():
    machine = Machine(lambda rows: 1 + 0.01 * rows + 0.2 * max(rows - 32, 0), draft=0.15)
    cycles = Server(machine).serve([request(0.6)] * 8, at_once=8)
    sizes = [each.size for cycle in cycles if len(cycle.shapes) == 8 for each in cycle.drafted]
    assert np.mean([size == 0.5 for size in sizes]) > 0.5


def test_a_batch_drafts_only_for_those_that_can_use_the_rows():
    cycles = Server(MACHINES["batch"]).serve([request(0.95), request(0.2)] * 4, at_once=8)
    assert np.median([len(each.drafted) for each in cycles if len(each.shapes) == 8]) == 4


def test_two_stalled_drafts_do_not_end_drafting():
    stalls = [10, 10]
    server = Server(FLAT_TO_16, lambda time: stalls.pop() if stalls and time < 1 else time)
    server.serve([request()])
    assert not stalls
    assert rate(server.serve([request()]), FLAT_TO_16) > 2


@pytest.mark.parametrize("seed", range(3))
def test_a_slow_first_step_does_not_hide_for_long_that_drafting_loses(seed):
    slow, jitter = [3, 3], Jitter(seed)  # the first token's pass is never timed
    machine = replace(GENTLE, draft=1.5)
    server = Server(machine, lambda time: jitter(time) * (slow.pop() if slow else 1))
    assert share_drafted(server.serve([request(0.5)]), 300) < 0.2


def test_drafting_stops_and_resumes_with_the_text():
    reply = made_up(list(range(1200)), lambda at: 0.0 if 200 < at < 700 else 0.8)
    cycles = Server(GENTLE).serve([Request(reply)])
    assert share_drafted(cycles, 50, 200) > 0.9 > 0.15 > share_drafted(cycles, 350, 700)
    assert share_drafted(cycles, 900) > 0.9


def test_drafting_resumes_even_if_every_reply_is_short():
    server = Server(GENTLE)
    server.serve([Request(with_useless_drafter(request().reply))])
    cycles = server.serve([request(0.9, length=12)] * 80)
    assert share_drafted(cycles[-40:], start=1) > 0.5


def test_plain_steps_are_pipelined_and_drafting_resumes_under_a_slow_caller():
    reply = made_up(TEXT, lambda at: 0.0 if at < 200 else 0.8)
    cycles = Server(GENTLE, caller_time=100).serve([Request(reply)])
    assert np.mean([cycle.pipelined for cycle in cycles if 80 < cycle.positions[0] < 200]) > 0.8
    assert share_drafted(cycles, 450) > 0.9


def test_what_was_measured_carries_over_to_the_next_reply():
    server = Server(FLAT_TO_16)
    first, second = (server.serve([request(length=100)]) for _ in range(2))
    assert first[1].shapes[0].rows == 1
    assert second[1].shapes[0].rows > 8


@pytest.mark.parametrize("proposal", ["auto", "copy"])
def test_a_long_copy_soon_takes_32_rows_and_more_without_the_drafter(proposal):
    reply = made_up(TEXT, 0.3, prompt=[*TEXT, UNIQUE])
    cycles = Server(MACHINES["CPU"]).serve([Request(reply, "auto", proposal)])
    assert np.median([shape.rows for shape in shapes(cycles, 70, 530)]) >= 32
    assert share_drafted(cycles, 70, 530) < 0.2
