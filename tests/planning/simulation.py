"""`auto` against fixed choices on every simulated machine: `python -m tests.planning.simulation`."""

from functools import cache
from itertools import product
from typing import NamedTuple

from .machines import MACHINES, Jitter, Machine
from .replies import TASKS, recorded
from .serving import Cycle, Request, Server, rate

CONTEXTS = (1_000, 32_000, 100_000)
PLAIN = (1, "walk")
FIXED_CHOICES = (
    PLAIN,
    *product((2, 3, 4, 5, 6, 8), ["walk"]),
    *product((2, 3, 4, 5, 8, 12, 16, 32, 64), ["tree"]),
    *product((2, 4, 8, 16, 32, 64), ["copy"]),
)

Workload = tuple[tuple[str, int], ...]  # recordings, by task and number
TUNING: Workload = tuple((task, number) for number in (0, 1) for task in TASKS)
HELD_OUT: Workload = tuple((task, number) for number in (2, 3) for task in TASKS)


class Score(NamedTuple):
    over_fixed: float  # over the best fixed choice in hindsight, which may be plain steps
    over_plain: float
    best_fixed: tuple[int, str]


def requests(workload: Workload, *settings, **named) -> list[Request]:
    return [Request(recorded(*each), *settings, **named) for each in workload]


@cache
def _fixed_cycles(workload: Workload, at_once: int, choice: tuple[int, str]) -> list[Cycle]:
    """A fixed choice drafts alike on every machine and at every context, so it runs once."""
    return Server(MACHINES["CPU"]).serve(requests(workload, *choice), at_once)


@cache
def fixed_rate(machine: Machine, context: int, workload: Workload, at_once: int, choice) -> float:
    cycles = [
        cycle._replace(
            shapes=[shape._replace(context=shape.context + context) for shape in cycle.shapes],
            drafted=[own + context for own in cycle.drafted],
        )
        for cycle in _fixed_cycles(workload, at_once, choice)
    ]
    return rate(cycles, machine)


def score(server: Server, context: int, workload: Workload, at_once: int, proposal="auto") -> Score:
    cycles = server.serve(requests(workload, "auto", proposal, context), at_once)
    auto = rate(cycles, server.machine)
    fixed = {
        choice: fixed_rate(server.machine, context, workload, at_once, choice)
        for choice in FIXED_CHOICES
    }
    best = max(fixed, key=fixed.get)
    return Score(auto / fixed[best], auto / fixed[PLAIN], best)
