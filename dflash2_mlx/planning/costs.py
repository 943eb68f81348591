"""What passes and drafts take on this machine, learned from those that generation runs anyway.

A timing is a sum of parts, such as "reading the weights for up to 16 rows" or "attention for a
tree of 8 rows, for each token of context". A Kalman filter keeps the logarithm of each part's
price, and how their errors hang together. So one timing also corrects the sizes near it, other
batches and other contexts, and heat or a busy machine moves all prices alike.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

# Rows are priced as the next of these sizes. They are the ends of the tiles that kernels work in.
SIZES = (1, 2, 3, 4, 5, 6, 7, 8, 12, 16, 20, 24, 32, 40, 48, 56, 64, 96, 128, 192, 256)

# Where each part's price is kept. The first three have one for each size.
_WEIGHTS, _CHAIN_ATTENTION, _TREE_ATTENTION, _ROW = range(0, 4 * len(SIZES), len(SIZES))
_SEQUENCE, _TREE, _DRAFT, _DRAFT_SEQUENCE, _DRAFT_ATTENTION, _PARTS = range(_ROW + 1, _ROW + 7)

# First guesses, as shares of a plain step. They are low, so that rows and the drafter get tried.
_SMALL_GUESS = 0.03  # a row, a sequence, or a tree's mask
_DRAFT_GUESS = 0.25
_ATTENTION_GUESS = 0.05 / 32_000  # for each row and token of context

# How far off the guesses may be, as standard deviations of their logarithms: any part's, and for
# each doubling of the rows the weights' steady rise, their steps, and attention's cliffs.
_PART_DOUBT, _RISE_DOUBT, _STEP_DOUBT, _CLIFF_DOUBT = 1.0, 0.25, 0.2, 0.35

_NOISE = 0.1  # of one timing
_DRIFT = 0.02  # of the machine's speed, from one timing to the next
_STALL_DOUBT = 0.3  # the share of an unexpected delay that counts as more noise
_MEMORY = 2000  # in timings
_RESTART_DOUBT = 0.3  # of the machine's speed, since the prices were stored
_OPTIMISM = 0.07  # the discount on a part that has not been timed


class Shape(NamedTuple):
    """One sequence's share of a pass."""

    rows: int
    branches: bool
    context: int


class DraftWork(NamedTuple):
    """One sequence's share of a draft."""

    passes: int  # of the drafter; sequences share them
    context: int


class Costs:
    """All in seconds. Until the first timing, a plain step is taken to last about one."""

    def __init__(self) -> None:
        self.widest = 1  # the most rows of any timed pass
        self._prices = _first_guesses()
        self._guesses = self._logs = np.log(self._prices)
        self._first_covariance = _first_covariance()
        # The machine's speed is unknown, and that error is the same in every part.
        self._covariance = self._first_covariance + 100.0
        self._timings = np.zeros(_PARTS)  # how many recent ones included each part

    def learned(self) -> dict[str, Any]:
        """All that the timings have taught, as JSON can hold it."""
        arrays = {"logs": self._logs, "covariance": self._covariance, "timings": self._timings}
        return {"widest": self.widest} | {name: each.tolist() for name, each in arrays.items()}

    @classmethod
    def resumed(cls, learned: dict[str, Any]) -> "Costs":
        """Goes on from what `learned` gave. Raises ValueError if that has other parts."""
        costs = cls()
        costs.widest = int(learned["widest"])
        costs._logs = np.array(learned["logs"], float).reshape(_PARTS)
        costs._timings = np.array(learned["timings"], float).reshape(_PARTS)
        costs._covariance = np.array(learned["covariance"], float).reshape(_PARTS, _PARTS)
        costs._covariance += _RESTART_DOUBT**2
        costs._reprice()
        return costs

    def shared(self, rows: int | np.ndarray) -> np.ndarray:
        """What a pass takes for each total of `rows`, whichever sequences they belong to."""
        return self._prices[_WEIGHTS + _size_index(rows)] + self._prices[_ROW] * rows

    def own(self, drafts: int, unbranched: int, context: int) -> np.ndarray:
        """What a sequence adds to a pass with 0 to `drafts` drafts, a chain up to `unbranched`."""
        parts = _size_index(np.arange(1, drafts + 2)) + _CHAIN_ATTENTION
        parts[unbranched + 1 :] += _TREE_ATTENTION - _CHAIN_ATTENTION
        seconds = self._prices[parts] * context + self._prices[_SEQUENCE]
        seconds[unbranched + 1 :] += self._prices[_TREE]
        return seconds

    def plain_step(self, contexts: Sequence[int]) -> float:
        prices, count = self._prices, len(contexts)
        own = prices[_SEQUENCE] * count + prices[_CHAIN_ATTENTION] * sum(contexts)
        return float(self.shared(count) + own)

    @property
    def usual_row(self) -> float:
        """What a row adds to a pass, on average over the sizes."""
        return float(self.shared(64) - self.shared(1)) / 63

    @property
    def shared_draft(self) -> float:
        """What a pass of the drafter takes to run at all."""
        return self._prices[_DRAFT]

    def own_draft(self, context: int) -> float:
        """What one sequence adds to the drafter's pass."""
        return self._prices[_DRAFT_SEQUENCE] + self._prices[_DRAFT_ATTENTION] * context

    def learn_pass(self, shapes: Sequence[Shape], seconds: float) -> None:
        total = sum(shape.rows for shape in shapes)
        self.widest = max(self.widest, total)
        amounts = np.zeros(_PARTS)
        amounts[_WEIGHTS + _size_index(total)] = 1
        amounts[_ROW], amounts[_SEQUENCE] = total, len(shapes)
        for rows, branches, context in shapes:
            if branches:
                amounts[_TREE_ATTENTION + _size_index(rows)] += context
                amounts[_TREE] += 1
            else:
                amounts[_CHAIN_ATTENTION + _size_index(rows)] += context
        self._learn(amounts, seconds)

    def draft(self, work: Sequence[DraftWork]) -> float:
        return float(_draft_amounts(work) @ self._prices)

    def learn_draft(self, work: Sequence[DraftWork], seconds: float) -> None:
        self._learn(_draft_amounts(work), seconds)

    def _learn(self, amounts: np.ndarray, seconds: float) -> None:
        """One step of the filter: `amounts` of each part took `seconds`."""
        if seconds <= 0:
            return  # a clock too coarse to see it
        self._forget()
        parts = amounts * np.exp(self._logs)
        expected = parts.sum()
        shares, surprise = parts / expected, math.log(seconds / expected)
        # A stall or a kernel's first build can make a timing long, but nothing makes it short.
        noise = _NOISE**2 + (_STALL_DOUBT * max(surprise, 0.0)) ** 2
        blame = self._covariance @ shares
        gain = blame / (blame @ shares + noise)
        self._logs = self._logs + gain * surprise
        self._covariance -= gain[:, None] * blame
        self._timings += amounts > 0
        self._reprice()

    def _reprice(self) -> None:
        self._prices = np.exp(self._logs - _OPTIMISM / np.sqrt(1 + self._timings))

    def _forget(self) -> None:
        """Moves a little back to the first guesses, at the machine's present speed."""
        errors = self._logs - self._guesses
        self._logs = self._logs - (errors - errors.sum() / _PARTS) / _MEMORY
        self._covariance += (self._first_covariance - self._covariance) / _MEMORY + _DRIFT**2
        self._timings *= 1 - 1 / _MEMORY


def _draft_amounts(work: Sequence[DraftWork]) -> np.ndarray:
    amounts = np.zeros(_PARTS)
    for passes, context in work:
        amounts[_DRAFT] = max(amounts[_DRAFT], passes)
        amounts[_DRAFT_SEQUENCE] += passes
        amounts[_DRAFT_ATTENTION] += passes * context
    return amounts


_SIZE_INDEX = np.searchsorted(SIZES, range(SIZES[-1] + 1))


def _size_index(rows: int | np.ndarray) -> np.ndarray:
    """More rows than the last size count as that size."""
    return _SIZE_INDEX.take(rows, mode="clip")


def _first_guesses() -> np.ndarray:
    guesses = np.full(_PARTS, _SMALL_GUESS)
    guesses[_WEIGHTS:_CHAIN_ATTENTION] = 1.0
    # Reading the keys and values at all takes as long as three more rows.
    guesses[_CHAIN_ATTENTION:_ROW] = _ATTENTION_GUESS * (3 + np.tile(SIZES, 2))
    guesses[_DRAFT], guesses[_DRAFT_ATTENTION] = _DRAFT_GUESS, _ATTENTION_GUESS
    return guesses


def _first_covariance() -> np.ndarray:
    """How the guesses' errors hang together: the closer two sizes, the more they share."""
    doublings = np.log2(SIZES)
    rise, walk = np.outer(doublings, doublings), np.minimum.outer(doublings, doublings)
    weights, attention = slice(_WEIGHTS, _CHAIN_ATTENTION), slice(_CHAIN_ATTENTION, _ROW)
    covariance = _PART_DOUBT**2 * np.eye(_PARTS)
    covariance[weights, weights] = _RISE_DOUBT**2 * rise + _STEP_DOUBT**2 * walk
    # Chains and trees have one level, but each has its own cliffs.
    covariance[attention, attention] = _PART_DOUBT**2 + _CLIFF_DOUBT**2 * np.kron(np.eye(2), walk)
    return covariance
