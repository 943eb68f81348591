"""How long the target and the drafter take on this machine, learned by timing real cycles.

A timing is a sum of parts, such as "reading the weights for up to 16 rows" or "attention for a
tree of 8 rows, for each token of context". A Kalman filter keeps the logarithm of each part's
price, and the covariance of their errors. So one timing also corrects the sizes near it, other
batches and other contexts, and heat or a busy machine moves all prices alike.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

# Rows are priced as the next of these sizes. They are the ends of the tiles that kernels work in.
SIZES = (1, 2, 3, 4, 5, 6, 7, 8, 12, 16, 20, 24, 32, 40, 48, 56, 64, 96, 128, 192, 256)

# Each part's index among the prices, as they are stored. The first three have one for each size.
_WEIGHTS, _CHAIN_ATTENTION, _TREE_ATTENTION, _ROW = range(0, 4 * len(SIZES), len(SIZES))
_SEQUENCE, _TREE, _DRAFT, _DRAFT_SEQUENCE, _DRAFT_ATTENTION, _PARTS = range(_ROW + 1, _ROW + 7)

# First guesses, as shares of a plain step. They are low, so that rows and the drafter get tried.
_SMALL_GUESS = 0.03  # a row, a sequence, or a tree's mask
_DRAFT_GUESS, _DRAFT_ROW_GUESS = 0.15, 0.012  # a pass of the drafter, and each row in it
_ATTENTION_GUESS = 0.05 / 32_000  # for each row and token of context

# Standard deviations, all of logarithms. The first four say how far off the guesses may be.
_PART_SD = 1.0  # any one part's price
_SLOPE_SD = 0.25  # the weights' steady rise with each doubling of the rows
_WEIGHTS_JUMP_SD = 0.2  # their jumps within one doubling
_ATTENTION_JUMP_SD = 0.35  # attention's jumps within one doubling
_TIMING_SD = 0.1  # the noise in one timing
_DRIFT_SD = 0.02  # the change in the machine's speed from one timing to the next
_RESTART_SD = 0.3  # the change in its speed since the prices were stored

_STALL_SHARE = 0.25  # of an unexpected delay counts as more noise
_BUILDING = 8  # a first draft that takes this many times as long as expected has built kernels
_MEMORY = 2000  # roughly how many of the latest timings count
_UNTIMED_DISCOUNT = 0.07  # on the price of a part that has not been timed, so that it gets tried


class PassWork(NamedTuple):
    """One sequence's share of the target's pass."""

    rows: int
    branches: bool  # whether they are a tree, and not a chain
    context: int  # tokens in its KV cache


class DraftWork(NamedTuple):
    """One sequence's share of the drafter's work."""

    passes: int  # of the drafter; sequences share them
    context: int
    size: float = 1.0  # its rows in each pass, as a share of the usual ones


class Costs:
    """The parts' prices. Until the first timing, a plain step is assumed to take about a second."""

    def __init__(self, draft_rows: int = 8) -> None:
        """`draft_rows` is how many a sequence usually has in a pass of the drafter."""
        self._draft_rows = draft_rows
        # Those that have run in this process, and whether that has been seen to build kernels.
        self._drafted_sizes: set[float] = set()
        self._passed_sizes: set[int] = set()
        self._builds_kernels = False
        self.widest = 1  # the most rows of any timed pass
        self._prices = _first_guesses(draft_rows)
        self._guesses = self._logs = np.log(self._prices)
        self._first_covariance = _first_covariance()
        # The machine's speed is unknown, and that error is the same in every part.
        self._covariance = self._first_covariance + 100.0
        self._timings = np.zeros(_PARTS)  # how many recent ones included each part

    def learned(self) -> dict[str, Any]:
        """All that the timings have taught, as JSON can hold it."""
        arrays = {"logs": self._logs, "covariance": self._covariance, "timings": self._timings}
        return {"widest": self.widest} | {name: each.tolist() for name, each in arrays.items()}

    def resumed(self, learned: dict[str, Any]) -> "Costs":
        """New costs that go on from `learned`. Raises ValueError if that has other parts."""
        costs = Costs(self._draft_rows)
        costs.widest = int(learned["widest"])
        costs._logs = np.array(learned["logs"], float).reshape(_PARTS)
        costs._timings = np.array(learned["timings"], float).reshape(_PARTS)
        costs._covariance = np.array(learned["covariance"], float).reshape(_PARTS, _PARTS)
        costs._covariance += _RESTART_SD**2
        costs._reprice()
        return costs

    def rows_seconds(self, rows: int | np.ndarray) -> np.ndarray:
        """What a pass takes for each total of `rows`, whichever sequences they belong to."""
        return self._prices[_WEIGHTS + _size_index(rows)] + self._prices[_ROW] * rows

    def sequence_seconds(self, drafts: int, chain_length: int, context: int) -> np.ndarray:
        """What one sequence adds to a pass, for each number of drafts from 0 to `drafts`.

        Up to `chain_length` drafts they are a chain, and beyond that a tree.
        """
        parts = _size_index(np.arange(1, drafts + 2)) + _CHAIN_ATTENTION
        parts[chain_length + 1 :] += _TREE_ATTENTION - _CHAIN_ATTENTION
        seconds = self._prices[parts] * context + self._prices[_SEQUENCE]
        seconds[chain_length + 1 :] += self._prices[_TREE]
        return seconds

    def plain_step_seconds(self, contexts: Sequence[int]) -> float:
        prices, count = self._prices, len(contexts)
        own = prices[_SEQUENCE] * count + prices[_CHAIN_ATTENTION] * sum(contexts)
        return float(self.rows_seconds(count) + own)

    @property
    def mean_row_seconds(self) -> float:
        """What a row adds to a pass, on average over the sizes."""
        return float(self.rows_seconds(64) - self.rows_seconds(1)) / 63

    @property
    def drafter_seconds(self) -> float:
        """What a pass of the drafter takes to run at all."""
        return self._prices[_DRAFT]

    def drafter_sequence_seconds(self, context: int) -> float:
        """What one sequence adds to each pass of the drafter, with the usual rows."""
        return self._prices[_DRAFT_SEQUENCE] + self._prices[_DRAFT_ATTENTION] * context

    def learn_pass(self, work: Sequence[PassWork], seconds: float) -> None:
        total = sum(each.rows for each in work)
        self.widest = max(self.widest, total)
        if (size := int(_size_index(total))) not in self._passed_sizes:
            self._passed_sizes.add(size)
            if self._builds_kernels:
                return  # so this pass may have built some too
        amounts = np.zeros(_PARTS)
        amounts[_WEIGHTS + size] = 1
        amounts[_ROW], amounts[_SEQUENCE] = total, len(work)
        for rows, branches, context in work:
            if branches:
                amounts[_TREE_ATTENTION + _size_index(rows)] += context
                amounts[_TREE] += 1
            else:
                amounts[_CHAIN_ATTENTION + _size_index(rows)] += context
        self._learn(amounts, seconds)

    def draft_seconds(self, work: Sequence[DraftWork]) -> float:
        return float(_draft_amounts(work) @ self._prices)

    def built_kernels(self, work: Sequence[DraftWork], seconds: float) -> bool:
        """Whether this draft was the first of its size, and so slow that it says nothing of the
        costs. If it were believed, the drafter would not be timed again for long."""
        is_new = any(each.size not in self._drafted_sizes for each in work)
        self._drafted_sizes.update(each.size for each in work)
        has_built = is_new and seconds > _BUILDING * self.draft_seconds(work)
        self._builds_kernels |= has_built
        return has_built

    def learn_draft(self, work: Sequence[DraftWork], seconds: float) -> None:
        self._learn(_draft_amounts(work), seconds)

    def _learn(self, amounts: np.ndarray, seconds: float) -> None:
        """One step of the filter: `amounts` of each part took `seconds`."""
        if seconds <= 0:
            return  # a clock too coarse to see it
        self._forget()
        parts = amounts * np.exp(self._logs)
        expected = parts.sum()
        shares, error = parts / expected, math.log(seconds / expected)
        # A stall or a kernel's first build can make a timing long, but nothing makes it short.
        noise = _TIMING_SD**2 + (_STALL_SHARE * max(error, 0.0)) ** 2
        with_total = self._covariance @ shares  # each part's covariance with the total
        gain = with_total / (with_total @ shares + noise)
        self._logs = self._logs + gain * error
        self._covariance -= gain[:, None] * with_total
        self._timings += amounts > 0
        self._reprice()

    def _reprice(self) -> None:
        """Sets the prices that bids use. A part's discount shrinks as it is timed."""
        self._prices = np.exp(self._logs - _UNTIMED_DISCOUNT / np.sqrt(1 + self._timings))

    def _forget(self) -> None:
        """Lets old timings fade: moves the prices' ratios a little towards the first guesses'."""
        errors = self._logs - self._guesses
        self._logs = self._logs - (errors - errors.sum() / _PARTS) / _MEMORY
        self._covariance += (self._first_covariance - self._covariance) / _MEMORY + _DRIFT_SD**2
        self._timings *= 1 - 1 / _MEMORY


def _draft_amounts(work: Sequence[DraftWork]) -> np.ndarray:
    amounts = np.zeros(_PARTS)
    for passes, context, size in work:
        amounts[_DRAFT] = max(amounts[_DRAFT], passes)
        amounts[_DRAFT_SEQUENCE] += passes * size
        amounts[_DRAFT_ATTENTION] += passes * size * context
    return amounts


_SIZE_INDEX = np.searchsorted(SIZES, range(SIZES[-1] + 1))


def _size_index(rows: int | np.ndarray) -> np.ndarray:
    """More rows than the last size count as that size."""
    return _SIZE_INDEX.take(rows, mode="clip")


def _first_guesses(draft_rows: int) -> np.ndarray:
    guesses = np.full(_PARTS, _SMALL_GUESS)
    guesses[_WEIGHTS:_CHAIN_ATTENTION] = 1.0
    # Reading the keys and values at all takes as long as three more rows.
    guesses[_CHAIN_ATTENTION:_ROW] = _ATTENTION_GUESS * (3 + np.tile(SIZES, 2))
    guesses[_DRAFT], guesses[_DRAFT_SEQUENCE] = _DRAFT_GUESS, _DRAFT_ROW_GUESS * draft_rows
    guesses[_DRAFT_ATTENTION] = _ATTENTION_GUESS * (3 + draft_rows) / 12  # it has few layers
    return guesses


def _first_covariance() -> np.ndarray:
    """The covariance of the guesses' errors. The closer two sizes, the more alike they err."""
    doublings = np.log2(SIZES)
    slope, jumps = np.outer(doublings, doublings), np.minimum.outer(doublings, doublings)
    weights, attention = slice(_WEIGHTS, _CHAIN_ATTENTION), slice(_CHAIN_ATTENTION, _ROW)
    covariance = _PART_SD**2 * np.eye(_PARTS)
    covariance[weights, weights] = _SLOPE_SD**2 * slope + _WEIGHTS_JUMP_SD**2 * jumps
    # Attention is about as dear for chains as for trees, but jumps at other sizes for each.
    covariance[attention, attention] = _PART_SD**2 + _ATTENTION_JUMP_SD**2 * np.kron(
        np.eye(2), jumps
    )
    return covariance
