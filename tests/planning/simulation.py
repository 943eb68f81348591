"""`auto` against fixed choices on every simulated machine.

`python -m tests.planning.simulation` prints the tables of docs/planner.md, in a few minutes.
"""

import json
from collections.abc import Iterator
from functools import cache
from itertools import product
from statistics import mean
from typing import NamedTuple

from .machines import FOUR_BIT_CPU, MACHINES, WITHOUT_KERNEL, Jitter, Machine
from .replies import TASKS, recorded, with_useless_drafter
from .serving import Cycle, Request, Server, rate

CONTEXTS = (1_000, 32_000, 100_000)
AT_ONCE = (1, 8)
PLAIN = (1, "walk")
FIXED_CHOICES = (
    PLAIN,
    *product((2, 3, 4, 5, 6, 8), ["walk"]),
    *product((3, 4, 5, 8, 12, 16), ["tree"]),
    *product((4, 8, 16), ["copy"]),
)
# These take long to run and seldom win.
MORE_FIXED_CHOICES = ((2, "tree"), (32, "tree"), (64, "tree"), *product((2, 32, 64), ["copy"]))

Workload = tuple[tuple[str, int], ...]  # recordings, by task and number


def workload(numbers=range(4), tasks=TASKS) -> Workload:
    return tuple((task, number) for number in numbers for task in tasks)


# The planner's constants were chosen on the first, and the figures come from the second.
TUNING, HELD_OUT = workload((0, 1)), workload((2, 3))


class Score(NamedTuple):
    over_fixed: float  # over the best fixed choice in hindsight, which may be plain steps
    over_plain: float
    best_fixed: tuple[int, str]


def requests(replies: Workload, *settings, **named) -> list[Request]:
    return [Request(recorded(*each), *settings, **named) for each in replies]


def new_server(machine: Machine, seed: int | None) -> Server:
    """With no seed, the timings have no noise."""
    return Server(machine) if seed is None else Server(machine, Jitter(seed))


@cache
def _fixed_cycles(
    replies: Workload, at_once: int, choice: tuple[int, str], is_stepwise=False
) -> list[Cycle]:
    """A fixed choice drafts alike on every machine and at every context, so it runs once."""
    server = Server(MACHINES["CPU"], is_stepwise=is_stepwise)
    return server.serve(requests(replies, *choice), at_once)


@cache
def fixed_rate(machine: Machine, context: int, replies: Workload, at_once: int, choice) -> float:
    return rate(_fixed_cycles(replies, at_once, choice), machine, context)


def scores(
    machine: Machine, seed: int | None, warm: bool, thorough: bool
) -> Iterator[tuple[int, int, Score]]:
    """Gives (context, sequences at once, score) on the held-out replies.

    A cold planner is new for each score. A warm one has served five other replies at the shortest
    context, and then goes through all the cases, so each context is still new to it once.
    """
    server = new_server(machine, seed)
    if warm:
        server.serve(requests(TUNING[:5], context=CONTEXTS[0]))
    choices = FIXED_CHOICES + MORE_FIXED_CHOICES if thorough else FIXED_CHOICES
    replies = HELD_OUT * 2 if thorough else HELD_OUT
    for context, at_once in product(CONTEXTS, AT_ONCE):
        auto = rate(server.serve(requests(replies, context=context), at_once), machine)
        fixed = {each: fixed_rate(machine, context, replies, at_once, each) for each in choices}
        best = max(fixed, key=fixed.get)
        yield context, at_once, Score(auto / fixed[best], auto / fixed[PLAIN], best)
        if not warm:
            server = Server(machine, server.clock)


def first_replies(
    machine: Machine, replies: Workload, at_once=1, proposal="auto", useless=False, seeds=range(2)
) -> float:
    """The rate over plain steps, with noise and with a new planner for each `at_once` replies."""
    asked, cycles = requests(replies, "auto", proposal), []
    if useless:
        asked = [each._replace(reply=with_useless_drafter(each.reply)) for each in asked]
    groups = [slice(start, start + at_once) for start in range(0, len(replies), at_once)]
    for seed, group in product(seeds, groups):
        cycles += new_server(machine, 1000 * seed + group.start).serve(asked[group], at_once)
    plain = [cycle for group in groups for cycle in _fixed_cycles(replies[group], at_once, PLAIN)]
    return rate(cycles, machine) / rate(plain, machine)


def after_a_restart(machine: Machine, context: int, seed: int | None) -> float:
    """`auto` over a fixed chain of 8, where each held-out reply is the first of a new process.

    The process before it served five other replies at that context, and stored its costs.
    """
    earlier = new_server(machine, seed)
    earlier.serve(requests(TUNING[:5], context=context))
    stored, cycles = json.dumps(earlier.planner.measured()), []
    for request in requests(HELD_OUT, context=context):
        server = Server(machine, earlier.clock)
        server.planner.resume(json.loads(stored))
        cycles += server.serve([request])
    return rate(cycles, machine) / fixed_rate(machine, context, HELD_OUT, 1, (8, "walk"))


def stepwise(machine: Machine, context: int, at_once: int, seed: int | None):
    """With an MTP head's costs: the score of a warm `auto`, and its mean depth."""
    server = Server(machine, float if seed is None else Jitter(seed), is_stepwise=True)
    server.serve(requests(TUNING[:5], context=CONTEXTS[0]))
    cycles = server.serve(requests(HELD_OUT, context=context), at_once)
    fixed = {
        each: rate(_fixed_cycles(HELD_OUT, at_once, each, True), machine, context)
        for each in FIXED_CHOICES
    }
    auto, best = rate(cycles, machine), max(fixed, key=fixed.get)
    depth = mean([passes for cycle in cycles for passes in cycle.passes] or [0])
    return Score(auto / fixed[best], auto / fixed[PLAIN], best), depth


def _print_stepwise() -> None:
    print(
        "| Machine | Context | At once | Best fixed | Over plain | `auto` over it | Noisy | Depth |"
    )
    for name, context, at_once in product(["M4 Pro", "M5 Pro"], CONTEXTS, AT_ONCE):
        (score, depth), *noisy = (
            stepwise(MACHINES[name], context, at_once, seed) for seed in (None, 101, 102, 103)
        )
        worst, (size, proposal) = min(each.over_fixed for each, _ in noisy), score.best_fixed
        figures = (f"{x:.2f}" for x in (score.over_plain, score.over_fixed, worst, depth))
        cells = (name, f"{context // 1000}K", at_once, f"{proposal} of {size}", *figures)
        print("|", " | ".join(map(str, cells)), "|", flush=True)


def _print_restarts() -> None:
    print("| Machine | Attention | 32K | Noisy | 100K | Noisy |")
    for way, machines in (("kernel", MACHINES), ("twin", WITHOUT_KERNEL)):
        for name in WITHOUT_KERNEL:
            cells = [name, way]
            for context in CONTEXTS[1:]:
                ratios = [
                    after_a_restart(machines[name], context, s) for s in (None, 101, 102, 103)
                ]
                cells += [f"{ratios[0]:.2f}", f"{min(ratios[1:]):.2f}"]
            print("|", " | ".join(cells), "|", flush=True)


def _print_scores() -> None:
    print("| Machine | Context | At once | Best fixed | Over plain | Warm | Noisy | Cold | Noisy |")
    for name, machine in MACHINES.items():
        runs = [
            scores(machine, seed, warm, thorough=True)
            for warm in (True, False)
            for seed in (None, 101, 102, 103)
        ]
        for cases in zip(*runs, strict=True):
            (context, at_once, first), ratios = cases[0], [case[2].over_fixed for case in cases]
            size, proposal = first.best_fixed
            best = "plain" if size == 1 else f"{proposal} of {size}"
            figures = (first.over_plain, ratios[0], min(ratios[1:4]), ratios[4], min(ratios[5:]))
            cells = (name, f"{context // 1000}K", at_once, best, *(f"{x:.2f}" for x in figures))
            print("|", " | ".join(map(str, cells)), "|", flush=True)


def _print_first_replies() -> None:
    cpu, chat = MACHINES["CPU"], workload(tasks=["chat", "sampled-chat"])
    easy, sampled = workload(tasks=["code", "arithmetic"]), workload(tasks=["sampled-chat"])
    cases = {
        **{task: (cpu, workload(tasks=[task])) for task in TASKS},
        **{f"code and arithmetic, {n} at once": (cpu, easy, n) for n in (2, 4, 8)},
        **{f"sampled chat, {n} at once": (cpu, sampled * 2, n) for n in (2, 4, 8)},
        "copies alone, editing": (cpu, workload(tasks=["editing"]), 1, "copy"),
        "copies alone, chat": (cpu, chat, 1, "copy"),
        "a useless drafter, chat": (cpu, chat, 1, "auto", True),
        "a 4-bit target, chat": (FOUR_BIT_CPU, chat),
        "a 4-bit target and a useless drafter, chat": (FOUR_BIT_CPU, chat, 1, "auto", True),
    }
    print("| First replies on the CPU | Over plain |")
    for name, case in cases.items():
        ratio = mean(first_replies(*case, seeds=[seed]) for seed in range(101, 105))
        print(f"| {name} | {ratio:.2f} |", flush=True)


if __name__ == "__main__":
    _print_restarts()
    _print_scores()
    _print_first_replies()
    _print_stepwise()
