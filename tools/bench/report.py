"""Runs to a table."""

from statistics import median

from rich import box
from rich.table import Table

from .measure import Run


def table(runs: list[Run], arms: list[str]) -> Table:
    """The first of `arms` is the baseline for ratio and text."""
    result = Table("task", "loop", box=box.MARKDOWN)
    for heading in ("tokens/s", "ratio", "acceptance", "first token", "same text"):
        result.add_column(heading, justify="right")
    for task in dict.fromkeys(run.task for run in runs):
        by_arm = [[run for run in runs if (run.task, run.arm) == (task, arm)] for arm in arms]
        for arm, own in zip(arms, by_arm, strict=True):
            result.add_row(task, arm, *_cells(own, by_arm[0]))
    return result


def _cells(runs: list[Run], baseline: list[Run]) -> list[str]:
    same = sum(a.tokens == b.tokens for a, b in zip(runs, baseline, strict=True))
    return [
        f"{_rate(runs):.1f}",
        f"{_ratio(_rate(runs), _rate(baseline)):.2f}",
        f"{_ratio(_decoded(runs), sum(run.cycles for run in runs)):.2f}",
        f"{median(run.first_token_seconds for run in runs):.2f} s",
        f"{same}/{len(runs)}",
    ]


def _decoded(runs: list[Run]) -> int:
    return sum(len(run.tokens) - 1 for run in runs)


def _rate(runs: list[Run]) -> float:
    return _ratio(_decoded(runs), sum(run.decode_seconds for run in runs))


def _ratio(a: float, b: float) -> float:
    return a / b if b else float("nan")  # every reply ended at its first token
