"""A race of several drafters: what each is called, and which was the fastest."""

import math
import os
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from statistics import stdev

from dflash2_mlx.errors import DFlashError

from .measure import Run
from .summary import Row

# Student's t for 95%, by degrees of freedom. Between two entries, the larger value serves.
_T_VALUES = {1: 12.71, 2: 4.30, 3: 3.18, 4: 2.78, 5: 2.57, 7: 2.36, 10: 2.23, 20: 2.09, 60: 2.00}


@dataclass(frozen=True)
class Winner:
    task: str
    sampling: str
    arm: str
    drafter: str | None  # its label; None for a loop without one
    tokens_per_second: float
    runner_up: str  # the fastest arm that is not the same drafter's
    lead: float  # over the runner-up; 0.1 is 10% more tokens a second
    noise: float | None  # the lead that chance could give; None from a single pair of runs
    clear: bool  # the lead is larger than the noise


def short_labels(names: list[str]) -> list[str]:
    """For each drafter, the fewest last parts of its name that no other ends in."""
    seen: dict[tuple[str, ...], str] = {}
    paths = [_parts(name) for name in names]
    for name, parts in zip(names, paths, strict=True):
        place = Path(*parts).resolve().parts if _is_local(name) else parts
        if place in seen:
            spelled = name if seen[place] == name else f"{seen[place]}, which is also {name},"
            raise DFlashError(f"--draft-model names {spelled} twice. Name each drafter once.")
        seen[place] = name

    def label(parts: tuple[str, ...]) -> str:
        ends = (parts[-count:] for count in range(1, len(parts)))
        unique = (end for end in ends if sum(path[-len(end) :] == end for path in paths) == 1)
        return os.path.join(*next(unique, parts))  # noqa: PTH118

    return [label(parts) for parts in paths]


def _is_local(name: str) -> bool:
    # Unlike Path's methods, these answer for any string, such as an overlong one.
    return os.path.exists(os.path.expanduser(name))  # noqa: PTH110, PTH111


def _parts(name: str) -> tuple[str, ...]:
    if _is_local(name):  # links are not followed, so that a label is what the user typed
        return Path(os.path.abspath(Path(name).expanduser())).parts  # noqa: PTH100
    location, at, revision = name.partition("@")  # a revision may hold slashes too
    *folders, last = location.rstrip("/").split("/")
    return (*folders, last + at + revision)


def find_winners(rows: list[Row], runs: list[Run], drafters: dict[str, str]) -> list[Winner]:
    """The fastest arm for each task and sampling. `drafters` has the label for each arm with one.

    A task has no winner if its replies ended too soon to time two rivals.
    """
    groups: dict[tuple[str, str], list[Row]] = defaultdict(list)
    for row in sorted(rows, key=lambda row: -row.tokens_per_second):
        groups[row.task, row.sampling].append(row)
    winners = []
    for task, sampling in dict.fromkeys((row.task, row.sampling) for row in rows):
        best, *others = groups[task, sampling]
        drafter = drafters.get(best.arm)
        rivals = (row for row in others if drafter is None or drafters.get(row.arm) != drafter)
        second = next(rivals, None)
        if second is None or not second.tokens_per_second:
            continue
        lead = best.tokens_per_second / second.tokens_per_second - 1
        noise = _noise(_runs_of(best, runs), _runs_of(second, runs))
        winners.append(
            Winner(
                task=task,
                sampling=sampling,
                arm=best.arm,
                drafter=drafter,
                tokens_per_second=best.tokens_per_second,
                runner_up=second.arm,
                lead=lead,
                noise=noise,
                clear=noise is not None and lead > noise,
            )
        )
    return winners


def _runs_of(row: Row, runs: list[Run]) -> list[Run]:
    return [r for r in runs if (r.task, r.sampling, r.arm) == (row.task, row.sampling, row.arm)]


def _noise(first: list[Run], second: list[Run]) -> float | None:
    """The 95% margin of the ratio of two arms' speeds.

    Runs are compared in the pairs that ran side by side, so a slow prompt is not noise.
    """
    logs = [
        math.log(a.decoded / a.decode_seconds * b.decode_seconds / b.decoded)
        for a, b in zip(first, second, strict=True)
        if all((a.decoded, a.decode_seconds, b.decoded, b.decode_seconds))
    ]
    if len(logs) < 2:
        return None
    t = min(value for freedom, value in _T_VALUES.items() if freedom < len(logs))
    return math.expm1(t * stdev(logs) / math.sqrt(len(logs)))
