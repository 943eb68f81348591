"""What passes and drafts take on this machine, learned from those that generation runs anyway."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

_SIZES = np.array([1, 2, 3, 4, 5, 6, 7, 8, 12, 16, 20, 24, 32, 40, 48, 56, 64, 96, 128, 192, 256])
_N = len(_SIZES)
_WEIGHTS, _CHAIN, _TREE = 0, _N, 2 * _N
_SEQUENCE, _BRANCHING, _DRAFT, _DRAFT_SEQUENCE, _DRAFT_CONTEXT = range(3 * _N, 3 * _N + 5)
_PARTS = 3 * _N + 5

ROW = 0.04
ATT = 0.2 / 32000
ATT_ROW = 0.15
SMALL = 0.03
DRAFT = 0.2
NOISE = 0.1
DRIFT = 0.02
SLOW = 0.25
MEMORY = 1000
OPTIMISM = 0.1
SLOPE, WALK, WHITE = 0.15, 0.15, 0.05
GSLOPE, GWALK, GWHITE, GTREE = 0.15, 0.3, 0.2, 0.3
LEVEL = 1.0


class Shape(NamedTuple):
    """One sequence's part of a pass."""

    rows: int
    branches: bool
    context: int


def _size(rows: int | np.ndarray) -> np.ndarray:
    return np.minimum(np.searchsorted(_SIZES, rows), _N - 1)


def _prior() -> np.ndarray:
    x = np.log2(_SIZES)

    def curve(slope: float, walk: float, white: float) -> np.ndarray:
        return slope**2 * np.outer(x, x) + walk**2 * np.minimum.outer(x, x) + white**2 * np.eye(_N)

    p = np.eye(_PARTS) * LEVEL**2
    p[:_N, :_N] = curve(SLOPE, WALK, WHITE)
    p[_N : 3 * _N, _N : 3 * _N] = np.tile(
        LEVEL**2 + curve(GSLOPE, GWALK, 0), (2, 2)
    ) + GWHITE**2 * np.eye(2 * _N)
    p[_TREE : 3 * _N, _TREE : 3 * _N] += curve(0, GTREE, 0)
    return p


class Costs:
    def __init__(self) -> None:
        self._prior = _prior()
        self._logs = np.zeros(_PARTS)
        self._covariance = self._prior + 100.0
        self._uses = np.zeros(_PARTS)
        self._factors = np.ones(_PARTS)

    def shared(self, rows: np.ndarray) -> np.ndarray:
        return self._factors[_size(rows)] * (1 + ROW * (rows - 1))

    def own(self, rows: np.ndarray, branches: np.ndarray, context: int) -> np.ndarray:
        f = self._factors
        attention = f[np.where(branches, _TREE, _CHAIN) + _size(rows)] * (1 + ATT_ROW * (rows - 1))
        return attention * (ATT * context) + SMALL * (f[_SEQUENCE] + f[_BRANCHING] * branches)

    def draft_shared(self) -> float:
        return DRAFT * self._factors[_DRAFT]

    def draft_own(self, context: int) -> float:
        f = self._factors
        return DRAFT / 4 * (f[_DRAFT_SEQUENCE] + f[_DRAFT_CONTEXT] * ATT * context)

    def learn_pass(self, shapes: Sequence[Shape], seconds: float) -> None:
        amounts, total = np.zeros(_PARTS), sum(shape.rows for shape in shapes)
        amounts[_size(total)] = 1 + ROW * (total - 1)
        for rows, branches, context in shapes:
            amounts[(_TREE if branches else _CHAIN) + _size(rows)] += (
                ATT * context * (1 + ATT_ROW * (rows - 1))
            )
            amounts[_SEQUENCE] += SMALL
            amounts[_BRANCHING] += SMALL * branches
        self._learn(amounts, seconds)

    def learn_draft(self, contexts: Sequence[int], seconds: float) -> None:
        amounts = np.zeros(_PARTS)
        amounts[_DRAFT] = DRAFT
        amounts[_DRAFT_SEQUENCE] = DRAFT / 4 * len(contexts)
        amounts[_DRAFT_CONTEXT] = DRAFT / 4 * ATT * sum(contexts)
        self._learn(amounts, seconds)

    def _learn(self, amounts: np.ndarray, seconds: float) -> None:
        covariance = self._covariance + self._prior / MEMORY + DRIFT**2
        parts = amounts * np.exp(self._logs)
        surprise = np.log(max(seconds, 1e-9) / parts.sum())
        shares = parts / parts.sum()
        spread = covariance @ shares
        variance = shares @ spread + NOISE**2 + SLOW * max(surprise, 0.0) ** 2
        self._logs = self._logs + spread * (surprise / variance)
        self._covariance = covariance - np.outer(spread, spread / variance)
        self._uses = self._uses * (1 - 1 / MEMORY) + (amounts > 0)
        self._factors = np.exp(self._logs - OPTIMISM / np.sqrt(1 + self._uses))
