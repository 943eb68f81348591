"""Compares `auto` with fixed block sizes on every simulated machine.

`python -m tests.planning.simulation` prints all tables, in about 20 minutes. Name some
after the command to print only those: `batches`, `scores`, `first-replies`, `restarts` or `mtp`.

"Best fixed" is the best single block size and proposal in hindsight. The figures are `auto`'s
speed over that choice's, unless the column says otherwise. A warm planner has served other replies,
and a cold one starts with the run. Each "Noisy" is the worst of three seeds of `Jitter`.

A rule in the planner is worth keeping only if some case here loses at least 1% without it.
"""

import json
import sys
import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial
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
    *product((2, 3, 4, 5, 8, 12, 16, 32, 64), ["tree"]),
    *product((2, 4, 8, 16, 32, 64), ["copy"]),
)
# A run that is not thorough tries only those that are best in some row of the tables.
# They are listed by the number of sequences at once.
WINNERS = {
    1: tuple(product((4, 5, 8, 16), ["tree"])),
    8: (PLAIN, (4, "walk"), (4, "tree"), (5, "tree")),
}
MTP_WINNERS = {1: ((3, "walk"), *product((4, 5, 16), ["tree"])), 8: ((2, "walk"), (4, "tree"))}
SEEDS = (None, 101, 102, 103)  # None is without noise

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


def new_server(machine: Machine, seed: int | None, is_mtp: bool = False) -> Server:
    return Server(machine, float if seed is None else Jitter(seed), is_mtp)


@cache
def _warm_server(machine: Machine, seed: int | None, is_mtp: bool = False) -> Server:
    """One that has served five replies at the shortest context. Use a copy of it."""
    server = new_server(machine, seed, is_mtp)
    server.serve(requests(TUNING[:5], context=CONTEXTS[0]))
    return server


@cache
def _fixed_cycles(replies: Workload, at_once: int, choice, is_mtp: bool) -> list[Cycle]:
    """A fixed choice drafts alike on every machine and at every context, so it runs once."""
    return Server(MACHINES["CPU"], is_mtp=is_mtp).serve(requests(replies, *choice), at_once)


@cache
def fixed_rate(
    machine: Machine, context: int, replies: Workload, at_once: int, choice, is_mtp: bool = False
) -> float:
    is_mtp = is_mtp and choice != PLAIN
    return rate(_fixed_cycles(replies, at_once, choice, is_mtp), machine, context)


def _score(auto: float, choices, rate_of: Callable[[tuple[int, str]], float]) -> Score:
    best = max(choices, key=rate_of)
    return Score(auto / rate_of(best), auto / rate_of(PLAIN), best)


def scores(
    machine: Machine, seed: int | None, warm: bool, thorough: bool
) -> Iterator[tuple[int, int, Score]]:
    """Gives (context, sequences at once, score) on the held-out replies.

    A cold planner is new for each score. A warm one goes through all the cases in turn, so each
    context is still new to it once.
    """
    server = _warm_server(machine, seed).copy() if warm else new_server(machine, seed)
    replies = HELD_OUT * 2 if thorough else HELD_OUT
    for context, at_once in product(CONTEXTS, AT_ONCE):
        auto = rate(server.serve(requests(replies, context=context), at_once), machine)
        fixed = partial(fixed_rate, machine, context, replies, at_once)
        yield context, at_once, _score(auto, FIXED_CHOICES if thorough else WINNERS[at_once], fixed)
        if not warm:
            server = Server(machine, server.clock.noise)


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
    plain = [c for group in groups for c in _fixed_cycles(replies[group], at_once, PLAIN, False)]
    return rate(cycles, machine) / rate(plain, machine)


def short_batches(machine: Machine, replies: Workload, seed: int | None) -> list[float]:
    """The rate over plain steps of a new planner's first three batches. In each, all the replies
    start together and have 48 tokens, so the last ones end alone."""

    def short(*settings) -> list[Request]:
        asked = requests(replies, *settings)
        return [r._replace(reply=replace(r.reply, tokens=r.reply.tokens[:48])) for r in asked]

    server, plain = new_server(machine, seed), Server(machine).serve(short(*PLAIN), len(replies))
    batches = (server.serve(short(), len(replies)) for _ in range(3))
    return [rate(cycles, machine) / rate(plain, machine) for cycles in batches]


def after_a_restart(machine: Machine, context: int, seed: int | None) -> float:
    """`auto` over a fixed chain of 8, where each held-out reply is the first of a new process.

    The process before it served five other replies at that context, and stored its costs.
    """
    earlier = new_server(machine, seed)
    earlier.serve(requests(TUNING[:5], context=context))
    stored, cycles = json.dumps(earlier.planner.measured()), []
    for request in requests(HELD_OUT, context=context):
        server = Server(machine, earlier.clock.noise)
        server.planner.resume(json.loads(stored))
        cycles += server.serve([request])
    return rate(cycles, machine) / fixed_rate(machine, context, HELD_OUT, 1, (8, "walk"))


def with_mtp(
    machine: Machine, context: int, at_once: int, seed: int | None, thorough: bool
) -> tuple[Score, float]:
    """The score of a warm `auto` at an MTP head's costs, and its mean depth.

    The lattices are still the small pair's, so this tests the choice of depth, and no real head.
    """
    server = _warm_server(machine, seed, is_mtp=True).copy()
    cycles = server.serve(requests(HELD_OUT, context=context), at_once)
    fixed = partial(fixed_rate, machine, context, HELD_OUT, at_once, is_mtp=True)
    depth = mean([each.passes for cycle in cycles for each in cycle.drafted] or [0])
    choices = FIXED_CHOICES if thorough else MTP_WINNERS[at_once]
    return _score(rate(cycles, machine), choices, fixed), depth


def _print_row(*cells) -> None:
    texts = (f"{cell:.2f}" if isinstance(cell, float) else str(cell) for cell in cells)
    print("|", " | ".join(texts), "|", flush=True)


def _case(name: str, context: int, at_once: int, score: Score) -> tuple:
    """The cells that a row of scores starts with."""
    size, proposal = score.best_fixed
    best = "plain" if size == 1 else f"{proposal} of {size}"
    return name, f"{context // 1000}K", at_once, best, score.over_plain


def _print_mtp() -> None:
    print("| Machine | Context | At once | Best fixed | Over plain | Warm | Noisy | Mean depth |")
    for name, context, at_once in product(["M4 Pro", "M5 Pro"], CONTEXTS, AT_ONCE):
        (score, depth), *noisy = (
            with_mtp(MACHINES[name], context, at_once, seed, thorough=True) for seed in SEEDS
        )
        worst = min(each.over_fixed for each, _ in noisy)
        _print_row(*_case(name, context, at_once, score), score.over_fixed, worst, float(depth))


def _print_restarts() -> None:
    print("| Over a chain of 8, after a restart | Attention | 32K | Noisy | 100K | Noisy |")
    for way, machines in (("kernel", MACHINES), ("twin", WITHOUT_KERNEL)):
        for name in WITHOUT_KERNEL:
            cells = [name, way]
            for context in CONTEXTS[1:]:
                quiet, *noisy = (after_a_restart(machines[name], context, seed) for seed in SEEDS)
                cells += [quiet, min(noisy)]
            _print_row(*cells)


def _print_scores() -> None:
    print("| Machine | Context | At once | Best fixed | Over plain | Warm | Noisy | Cold | Noisy |")
    for name, machine in MACHINES.items():
        runs = [scores(machine, seed, warm, True) for warm in (True, False) for seed in SEEDS]
        for cases in zip(*runs, strict=True):
            ratios = [score.over_fixed for *_, score in cases]
            figures = ratios[0], min(ratios[1:4]), ratios[4], min(ratios[5:])
            _print_row(*_case(name, *cases[0]), *figures)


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
        _print_row(name, mean(first_replies(*case, seeds=[seed]) for seed in range(101, 105)))


def _print_batches() -> None:
    print("| Eight short replies, over plain | Machine | First batch | Second | Third |")
    for name, tasks in product(MACHINES, (["code", "arithmetic"], ["sampled-chat"] * 2)):
        runs = [short_batches(MACHINES[name], workload(tasks=tasks), seed) for seed in SEEDS]
        _print_row(", ".join(dict.fromkeys(tasks)), name, *map(mean, zip(*runs, strict=True)))


_TABLES = {
    "batches": _print_batches,
    "scores": _print_scores,
    "first-replies": _print_first_replies,
    "restarts": _print_restarts,
    "mtp": _print_mtp,
}

if __name__ == "__main__":
    warnings.filterwarnings("ignore", "The acceptance length stays")  # the useless drafter's
    for table in sys.argv[1:] or _TABLES:
        _TABLES[table]()
        print()
