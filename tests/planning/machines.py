"""What passes and drafts cost on the simulated machines. We measured none of it on a Mac.

    CPU      The small pair in float32, with OpenBLAS.
    batch    The same with passes that are shared well: 8 sequences take 150 ms for a row each, and
             270 ms for four.
    M4 Pro   Qwen3.8-27B in 4 bits, as published by mlx-dspark (up to 16 rows, and attention) and by
             Kapitsa (32 rows).
    M5 Pro   Kapitsa's cycles of 8, 16 and 32 rows for that model, with the M4 Pro's attention.
    experts  Kapitsa's cycles of up to 8 rows for Qwen3.6-35B-A3B on an M4 Pro.

Past its last known point, a curve is extended linearly. The costs of the drafter, of one more
sequence and of the host's work are our estimates.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, cached_property

import numpy as np

from dflash2_mlx.planning.costs import DraftWork, PassWork


def through(points: dict[int, float], tile: int = 1) -> Callable[[int], float]:
    """Straight lines through `points`, the last one extended. Past them, rows fill whole tiles."""
    (before, low), (last, high) = list(points.items())[-2:]
    known = np.interp(range(last + 1), list(points), list(points.values())).tolist()

    def cost(rows):
        if rows <= last:
            return known[rows]
        return high + (high - low) / (last - before) * (math.ceil(rows / tile) * tile - last)

    return cost


@dataclass(frozen=True)
class Machine:
    """In milliseconds."""

    weights: Callable[[int], float]  # by the rows of all sequences
    draft: float  # for one sequence; for more, it rises as `weights` does
    attention: Callable[[int, bool], float] = lambda rows, branches: 0.0  # at a context of 32K
    sequence: float = 0.0  # for each after the first
    tree: float = 0.0  # for each sequence whose drafts branch
    host: float = 0.0  # the host's work before each pass, which a pipelined step hides

    def pass_time(self, work: list[PassWork], earlier: int = 0) -> float:
        """The device's time, as if each sequence had `earlier` more tokens of context."""
        time = self.weights(sum(each.rows for each in work)) + self.sequence * (len(work) - 1)
        for rows, branches, context in work:
            time += self.attention(rows, branches) * (context + earlier) / 32_000
            if branches:
                time += self.tree
        return time

    @cached_property
    def exact(self) -> "Machine":
        """The same machine in exact passes, whose products have 4 to 16 rows, as on Metal."""

        def weights(rows):
            return sum(self.weights(max(min(rows - done, 16), 4)) for done in range(0, rows, 16))

        return replace(self, weights=weights)

    def draft_time(self, work: list[DraftWork], is_mtp: bool, earlier: int = 0) -> float:
        """A DFlash drafter has about a sixth of the target's layers. An MTP head reads 6.5% of the
        target's weights in each pass, and has one layer of attention to the target's 16."""
        if is_mtp:
            time = 0.0
            for depth in range(max(each.passes for each in work)):
                live = [context + earlier for passes, context, _ in work if passes > depth]
                time += 0.065 * self.weights(len(live))
                time += self.attention(1, False) * sum(live) / 32_000 / 16
            return time
        rows = [round(8 * each.size) for each in work]
        weights = self.draft * self.weights(sum(rows)) / self.weights(8)
        attention = sum(
            self.attention(own, False) * (each.context + earlier) / 32_000
            for own, each in zip(rows, work, strict=True)
        )
        return weights + (attention + self.sequence * (len(work) - 1)) / 6


# One layer at 32K. Ours has never been timed, so mlx-dspark's, of a like design, stands in.
_VECTOR = through({1: 0.73, 4: 1.95, 5: 2.48})
_UNFUSED = through({6: 7.0, 8: 7.5, 16: 8.0})
_SPLIT = 1.56  # MLX's own, for a chain of 6 to 8
_KERNEL = through({4: 0.87, 8: 1.56, 16: 3.3}, tile=8)


def _by_mlx(rows, branches):
    if rows <= 5:
        return _VECTOR(rows)
    return _SPLIT if rows <= 8 and not branches else _UNFUSED(rows)


def _by_twin(rows, branches):
    at_once = 5 if branches else 8
    return sum(_by_mlx(min(at_once, rows - start), branches) for start in range(0, rows, at_once))


def _metal_attention(layers: float, has_kernel: bool = True) -> Callable[[int, bool], float]:
    """Each size takes its fastest way, as after the timing at load."""

    @cache
    def attention(rows, branches):
        ways = [_by_mlx(rows, branches), _by_twin(rows, branches)]
        return layers * min([*ways, _KERNEL(rows)] if has_kernel and rows > 1 else ways)

    return attention


def _m4_weights(rows):
    tiles = {1: 68, 2: 71, 3: 74, 8: 96, 16: 165}
    return next((ms for most, ms in tiles.items() if rows <= most), 264 * math.ceil(rows / 32))


def _m5_weights(rows):
    tiles = {1: 60, 2: 62, 3: 64, 8: 69, 16: 74}
    return next((ms for most, ms in tiles.items() if rows <= most), 33 + 82 * math.ceil(rows / 32))


def _cpu_attention(rows, branches):
    return 260 + 100 * rows


_CPU_FULL_TILES = through({1: 75, 8: 90, 16: 112, 32: 165, 64: 270})


def _cpu_weights(rows):
    """OpenBLAS works on four rows at a time, so seven rows cost more than eight."""
    leftover = rows % 4 if rows > 2 else 0
    return _CPU_FULL_TILES(rows) + 4 * leftover


MACHINES = {
    "CPU": Machine(_cpu_weights, 35, _cpu_attention, 19, 2, 2),
    "batch": Machine(through({1: 80, 8: 110, 32: 230, 64: 375}), 38, _cpu_attention, 4.5, 2, 2),
    "M4 Pro": Machine(_m4_weights, 13, _metal_attention(16), 2, 2, 2),
    "M5 Pro": Machine(_m5_weights, 10, _metal_attention(16), 2, 2, 2),
    "experts": Machine(
        through({1: 14.8, 2: 16.4, 4: 19.1, 8: 23.1}), 3, _metal_attention(6.7), 1, 1, 2
    ),
}
# If the attention kernel fails its check.
WITHOUT_KERNEL = {
    name: replace(MACHINES[name], attention=_metal_attention(16, has_kernel=False))
    for name in ("M4 Pro", "M5 Pro")
}
FOUR_BIT_CPU = Machine(through({1: 75, 2: 143}), 112, _cpu_attention, 19, 2, 2)


class Jitter:
    """A busy machine: each timing is off by about 10%, one in 30 stalls, and the pace drifts."""

    def __init__(self, seed: int) -> None:
        self._random, self._pace = np.random.default_rng(seed), 0.0

    def __call__(self, time: float) -> float:
        self._pace = 0.99 * self._pace + self._random.normal(0, 0.025)
        stall = self._random.uniform(1.5, 4) if self._random.random() < 1 / 30 else 1
        return time * stall * math.exp(self._pace + self._random.normal(0, 0.1))
