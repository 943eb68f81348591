"""From the drafter's scores and a copy's length to the chance that a draft is right."""

from bisect import bisect
from dataclasses import dataclass

import numpy as np

_SUREST = 0.99
_PROBABILITY_EDGES = np.array([0.02, 0.06, 0.15, 0.3, 0.5, 0.7, 0.85, 0.95])
_MATCH_EDGES = (3, 4, 6, 9, 16, 32, 64)
_COPY_PRIORS = (0.25, 0.35, 0.5, 0.65, 0.8, 0.88, 0.94, 0.97)
_AGREEMENT_EDGES = (0.05, 0.3, 0.7)
# A match and the drafter are two witnesses: their odds multiply, less what both would count.
_SHARED_ODDS = 0.17
_LEAST_OPINION = 0.025  # of a token that the drafter did not think of


@dataclass
class _Ratio:
    """Hits over expected hits, near 1 until there is evidence. Old evidence fades."""

    prior: float
    memory: float  # in observations
    hits: np.ndarray | float = 0.0
    expected: np.ndarray | float = 0.0

    @property
    def value(self) -> np.ndarray:
        return np.asarray((self.hits + self.prior) / (self.expected + self.prior))

    def add(self, hits: np.ndarray | float, expected: np.ndarray | float) -> None:
        fade = 1 - 1 / self.memory
        self.hits, self.expected = fade * self.hits + hits, fade * self.expected + expected


class LatticeCalibration:
    """The selector's probability, times a slow factor for its range and a quick one for all.

    The quick one follows the text, and falls within a few cycles for a useless drafter.
    """

    def __init__(self) -> None:
        bins = len(_PROBABILITY_EDGES) + 1
        self._by_range = _Ratio(15, 1000, np.zeros(bins), np.zeros(bins))
        self._level = _Ratio(1.5, 25)

    @property
    def level(self) -> float:
        return float(self._level.value)

    def chances(self, probabilities: np.ndarray) -> np.ndarray:
        """The last axis holds the candidates after one predecessor."""
        factors = self._by_range.value[np.searchsorted(_PROBABILITY_EDGES, probabilities)]
        chances = probabilities * factors * self.level
        return chances / np.maximum(chances.sum(axis=-1, keepdims=True) / _SUREST, 1)

    def learn(self, probabilities: np.ndarray, right: int | None) -> None:
        """`right` is the candidate that the target chose, if it chose one."""
        ranges, factors = np.searchsorted(_PROBABILITY_EDGES, probabilities), self._by_range.value
        hits = np.bincount(ranges[[] if right is None else [right]], minlength=len(factors))
        self._by_range.add(hits, np.bincount(ranges, probabilities * self.level, len(factors)))
        self._level.add(right is not None, probabilities @ factors[ranges])


class CopyCalibration:
    """By the length of the match, and by how far the drafter agrees if it ran."""

    def __init__(self) -> None:
        self._ratios: dict[tuple[int, int], _Ratio] = {}

    def chance(self, matched: int, drafter_chance: float | None) -> float:
        ratio = float(self._ratio(matched, drafter_chance).value)
        return min(_SUREST, _copy_prior(matched, drafter_chance) * ratio)

    def learn(self, matched: int, drafter_chance: float | None, right: bool) -> None:
        self._ratio(matched, drafter_chance).add(right, _copy_prior(matched, drafter_chance))

    def _ratio(self, matched: int, drafter_chance: float | None) -> _Ratio:
        agreement = -1 if drafter_chance is None else bisect(_AGREEMENT_EDGES, drafter_chance)
        key = (bisect(_MATCH_EDGES, matched), agreement)
        if key not in self._ratios:
            self._ratios[key] = _Ratio(3, 100)
        return self._ratios[key]


def _copy_prior(matched: int, drafter_chance: float | None) -> float:
    alone = _COPY_PRIORS[bisect(_MATCH_EDGES, matched)]
    if drafter_chance is None:
        return alone
    drafter_chance = max(drafter_chance, _LEAST_OPINION)
    odds = _odds(drafter_chance) * _odds(alone) / _SHARED_ODDS
    return odds / (1 + odds)


def _odds(chance: float) -> float:
    return chance / (1 - chance)
