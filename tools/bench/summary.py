"""Runs to one row of figures for each task, sampling and loop."""

from dataclasses import dataclass
from statistics import median

from .measure import Run


@dataclass(frozen=True)
class Row:
    task: str
    sampling: str
    arm: str
    tokens_per_second: float
    ratio: float  # over the baseline's
    worst_ratio: float  # of a single prompt, its repeats pooled
    best_ratio: float
    acceptance_length: float
    first_token_seconds: float
    peak_bytes: int
    runs: int
    same_text: int | None  # runs with the baseline's tokens; None when sampling


def summarise(runs: list[Run], arms: list[str]) -> list[Row]:
    """The first of `arms` is the baseline."""
    rows = []
    for group in dict.fromkeys((run.sampling, run.task) for run in runs):
        by_arm = [[r for r in runs if (r.sampling, r.task, r.arm) == (*group, arm)] for arm in arms]
        rows += [_row(own, by_arm[0]) for own in by_arm]
    return rows


def _row(runs: list[Run], baseline: list[Run]) -> Row:
    def ratio_on(prompt: int) -> float:
        own, other = ([run for run in each if run.prompt == prompt] for each in (runs, baseline))
        return _ratio(_rate(own), _rate(other))

    ratios = list(filter(None, map(ratio_on, {run.prompt for run in runs}))) or [0.0]
    same = sum(a.tokens == b.tokens for a, b in zip(runs, baseline, strict=True))
    return Row(
        task=runs[0].task,
        sampling=runs[0].sampling,
        arm=runs[0].arm,
        tokens_per_second=_rate(runs),
        ratio=_ratio(_rate(runs), _rate(baseline)),
        worst_ratio=min(ratios),
        best_ratio=max(ratios),
        acceptance_length=_ratio(_decoded(runs), sum(run.cycles for run in runs)),
        first_token_seconds=median(run.first_token_seconds for run in runs),
        peak_bytes=max(run.peak_bytes for run in runs),
        runs=len(runs),
        same_text=same if runs[0].sampling == "greedy" else None,
    )


def _decoded(runs: list[Run]) -> int:
    return sum(run.decoded for run in runs)


def _rate(runs: list[Run]) -> float:
    return _ratio(_decoded(runs), sum(run.decode_seconds for run in runs))


def _ratio(a: float, b: float) -> float:
    return a / b if b else 0.0  # every reply ended at its first token
