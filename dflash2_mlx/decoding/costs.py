"""What a pass of n rows takes on this machine, from the passes that generation runs anyway."""

import math
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from statistics import median, median_low

# In cycles. One sample may be a kernel's first build.
_LONE_SAMPLE_LASTS = 48
_SAMPLES_LAST = 500
_FRESH_PER_SAMPLE = 2
_KEPT_SAMPLES = 25
_SETTLED_SAMPLES = 3
_PACE_SAMPLES = 5
# Unmeasured sizes get this share of the rise that smaller ones suggest, so each is tried.
_OPTIMISM = 0.8
_ASSUMED_RISE_PER_ROW = 0.1


@dataclass
class Timing:
    """In seconds at a pace of 1."""

    samples: list[tuple[int, float]] = field(default_factory=list)  # with their cycles
    usual: float = 0.0
    cycle: int = 0  # of the last sample

    def add(self, seconds: float, cycle: int) -> None:
        recent = [sample for sample in self.samples if cycle - sample[0] <= _SAMPLES_LAST]
        self.samples = [*recent, (cycle, seconds)][-_KEPT_SAMPLES:]
        self.usual, self.cycle = median_low(each for _, each in self.samples), cycle

    def holds(self, cycle: int) -> bool:
        return cycle - self.cycle <= (
            _SAMPLES_LAST if len(self.samples) > 1 else _LONE_SAMPLE_LASTS
        )

    def is_settled(self, cycle: int) -> bool:
        return len(self.samples) >= _SETTLED_SAMPLES and self.holds(cycle)


class Costs:
    """For one pair, one kind of sampling and one range of context lengths. All in seconds.

    Heat and other programs slow every pass alike. That factor, the pace, is followed on its own,
    so that sizes which were timed at different moments can be compared.

    The plain step and the draft are the yardsticks: a run of either moves the pace alone. If it
    moved both, pace and timing would wander off together and misprice whatever is not in use.
    """

    def __init__(self) -> None:
        self._passes: dict[tuple[int, bool], Timing] = {}  # by rows, and whether they branch
        self._drafts: dict[int, Timing] = {}  # by depth
        self._cycle = 0
        self._pace = 1.0
        self._paces = deque([1.0], _PACE_SAMPLES)
        self._doubts_plain = False
        self._yardstick: Timing | None = None  # the last one timed
        self._in_a_row = 0

    def record_pass(self, rows: int, branches: bool, seconds: float) -> None:
        self._cycle += 1
        self._doubts_plain &= rows > 1
        timing = self._passes.setdefault((rows, branches), Timing())
        self._record(timing, seconds, is_yardstick=rows == 1)

    def record_draft(self, depth: int, seconds: float) -> None:
        self._record(self._drafts.setdefault(depth, Timing()), seconds, is_yardstick=True)

    def _record(self, timing: Timing, seconds: float, is_yardstick: bool) -> None:
        seconds, settled = max(seconds, 1e-9), timing.is_settled(self._cycle)
        if is_yardstick:
            self._in_a_row = self._in_a_row + 1 if timing is self._yardstick else 1
            self._yardstick = timing
        if settled:
            self._paces.append(seconds / timing.usual)
        if settled and is_yardstick and self._in_a_row > _SETTLED_SAMPLES:
            timing.cycle = self._cycle
        else:
            timing.add(seconds / self._pace, self._cycle)
        # A median, like the timings. Noise is skewed, so a mean would pull away from them for ever.
        self._pace = median(self._paces)

    def draft(self, depth: int, samples: int = 2) -> float:
        """Free unless it has lately been timed that often, so that it is."""
        timing = self._drafts.get(depth, Timing())
        known = len(timing.samples) >= samples and self._cycle - timing.cycle <= _SAMPLES_LAST
        return self._pace * timing.usual if known else 0.0

    @property
    def plain(self) -> float:
        return self.curve([1], False)[1]

    @property
    def knows_plain(self) -> bool:
        return self._plain_timing.is_settled(self._cycle) and not self._doubts_plain

    def doubt_plain(self, patience: float = 1.0) -> None:
        """The plain step is timed again, the sooner the fewer samples it has."""
        timing = self._plain_timing
        fresh = patience * _FRESH_PER_SAMPLE * len(timing.samples)
        self._doubts_plain = self._cycle - timing.cycle > fresh

    @property
    def _plain_timing(self) -> Timing:
        return self._passes.get((1, False), Timing())

    @property
    def widest_to_try(self) -> int:
        """Doubling bounds what a wrong guess can lose."""
        return 2 * max(self._measured(False) | self._measured(True), default=1)

    def curve(self, sizes: Iterable[int], branches: bool) -> dict[int, float]:
        """It need not rise: a size that fills a kernel's tiles can beat a smaller one."""
        chains, trees = self._measured(False), self._measured(True)
        if branches:
            measured = chains | trees
        else:  # never dearer than a tree
            measured = chains | {n: min(tree, chains.get(n, tree)) for n, tree in trees.items()}
        measured.setdefault(1, min(measured.values(), default=1.0))
        return {rows: measured.get(rows) or _guess(measured, rows) for rows in sizes}

    def _measured(self, of_trees: bool) -> dict[int, float]:
        return {
            rows: self._pace * timing.usual
            for (rows, branches), timing in self._passes.items()
            if branches == of_trees and timing.holds(self._cycle)
        }


def _guess(measured: dict[int, float], rows: int) -> float:
    """From the sizes below alone: a step up may lie anywhere before the next measured one."""
    # A dear size says little of larger ones, so each counts as the cheapest that would hold it.
    least = {n: min(measured[wider] for wider in measured if wider >= n) for n in measured}
    *smaller, below = sorted(size for size in least if size < rows)
    ceiling = min((seconds for size, seconds in least.items() if size > rows), default=math.inf)
    # Per row, overall and since half as many rows; closer neighbours would be mostly noise.
    starts = {1, *[size for size in smaller if 2 * size <= below][-1:]} - {below}
    rises = [(least[below] - least[start]) / (below - start) for start in starts]
    rise = max(rises, default=_ASSUMED_RISE_PER_ROW * least[1])
    return min(ceiling, least[below] + _OPTIMISM * rise * (rows - below))
