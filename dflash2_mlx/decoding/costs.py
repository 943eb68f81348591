"""What a pass of n rows takes on this machine, from the passes that generation runs anyway."""

import math
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from statistics import median, median_low

# In cycles. One sample may be a kernel's first build; any sample may be from a hotter machine.
_LONE_SAMPLE_LASTS = 48
_SAMPLES_LAST = 500
_FRESH_FOR = 24
# Every choice is weighed against a plain step, so that is timed more often.
_PLAIN_SAMPLES = 3
# Unmeasured sizes get this share of the rise that smaller ones suggest, so each is tried.
_OPTIMISM = 0.8
_ASSUMED_RISE_PER_ROW = 0.1


@dataclass
class Timing:
    samples: deque[float] = field(default_factory=lambda: deque(maxlen=9))
    seconds: float = 0.0
    cycle: int = 0  # of the last sample

    def add(self, seconds: float, cycle: int) -> None:
        if cycle - self.cycle > _SAMPLES_LAST:
            self.samples.clear()
        self.samples.append(seconds)
        self.seconds, self.cycle = median_low(self.samples), cycle

    def holds(self, cycle: int) -> bool:
        return cycle - self.cycle <= (
            _SAMPLES_LAST if len(self.samples) > 1 else _LONE_SAMPLE_LASTS
        )


class Costs:
    """For one pair, one kind of sampling and one range of context lengths. All in seconds."""

    def __init__(self) -> None:
        self._passes: dict[tuple[int, bool], Timing] = {}  # by rows, and whether they branch
        self._drafts: dict[int, Timing] = {}  # by depth
        self._cycle = 0

    def record_pass(self, rows: int, branches: bool, seconds: float) -> None:
        self._cycle += 1
        self._passes.setdefault((rows, branches), Timing()).add(seconds, self._cycle)

    def record_draft(self, depth: int, seconds: float) -> None:
        self._drafts.setdefault(depth, Timing()).add(seconds, self._cycle)

    def draft(self, depth: int, samples: int = 2) -> float:
        """Free until it has been timed that often, so that it is."""
        timing = self._drafts.get(depth, Timing())
        return timing.seconds if len(timing.samples) >= samples else 0.0

    @property
    def plain(self) -> float:
        return self.curve([1], False)[1]

    @property
    def knows_plain(self) -> bool:
        timing = self._passes.get((1, False), Timing())
        return len(timing.samples) >= _PLAIN_SAMPLES and timing.holds(self._cycle)

    def doubt_plain(self) -> None:
        """For a close call: unless it is fresh, the plain step is timed again."""
        timing = self._passes.get((1, False))
        if timing and self._cycle - timing.cycle > _FRESH_FOR:
            del self._passes[1, False]

    @property
    def widest_to_try(self) -> int:
        """Doubling bounds what a wrong guess can lose."""
        return 2 * max(self._measured(True), default=1)

    def curve(self, sizes: Iterable[int], branches: bool) -> dict[int, float]:
        measured = {1: min(self._measured(True).values(), default=1.0)} | self._measured(branches)
        measured = _rising(measured)
        return {rows: measured.get(rows) or _guess(measured, rows) for rows in sizes}

    def _measured(self, with_trees: bool) -> dict[int, float]:
        """A tree's time stands for its size where both kinds were measured."""
        return {
            rows: max(timing.seconds, 1e-9)
            for (rows, branches), timing in sorted(self._passes.items())
            if timing.holds(self._cycle) and (with_trees or not branches)
        }


def _rising(measured: dict[int, float]) -> dict[int, float]:
    """Fewer rows never take longer, so neighbours whose timings say so get their median."""
    runs: list[list[float]] = []
    for rows in sorted(measured):
        runs.append([measured[rows]])
        while len(runs) > 1 and median(runs[-2]) > median(runs[-1]):
            runs[-2:] = [runs[-2] + runs[-1]]
    return dict(zip(sorted(measured), (median(run) for run in runs for _ in run), strict=True))


def _guess(measured: dict[int, float], rows: int) -> float:
    """From the sizes below alone: a step up may lie anywhere before the next measured one."""
    *smaller, below = sorted(size for size in measured if size < rows)
    ceiling = min((seconds for size, seconds in measured.items() if size > rows), default=math.inf)
    # Per row, overall and since half as many rows; closer neighbours would be mostly noise.
    starts = {1, *[size for size in smaller if 2 * size <= below][-1:]} - {below}
    rises = [(measured[below] - measured[start]) / (below - start) for start in starts]
    rise = max(rises, default=_ASSUMED_RISE_PER_ROW * measured[1])
    return min(ceiling, measured[below] + _OPTIMISM * rise * (rows - below))
