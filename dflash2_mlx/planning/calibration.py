"""From the drafter's probabilities and a copy's length to the chance that a draft is right."""

from bisect import bisect
from collections import defaultdict

import numpy as np

_SUREST = 0.99
_PROBABILITY_EDGES = (0.05, 0.3, 0.7)
_EVEN_MATCH = 4  # a copy that matches this many tokens is first taken to be right half the time
_LEAST_OPINION = 0.025  # of a token that the drafter did not think of
_SHARED_ODDS = 0.17


class HitRatio:
    """Hits over expected hits. It is 1 until there is evidence, and old evidence fades."""

    def __init__(self, prior: float, memory: float) -> None:
        self._prior, self._fade = prior, 1 - 1 / memory
        self._hits = self._expected = 0.0
        self.value = 1.0

    def add(self, hits: float, expected: float) -> None:
        self._hits = self._fade * self._hits + hits
        self._expected = self._fade * self._expected + expected
        self.value = (self._hits + self._prior) / (self._expected + self._prior)


class Calibration:
    def __init__(self) -> None:
        self._level = HitRatio(1.5, 50)
        self._copies: dict[tuple[int, int], HitRatio] = defaultdict(lambda: HitRatio(3, 100))

    def candidate_chances(self, probabilities: np.ndarray) -> np.ndarray:
        return probabilities * min(self._level.value, _SUREST)

    def learn_candidates(self, probabilities: np.ndarray, right: int | None) -> None:
        best = probabilities.argmax()
        self._level.add(right == best, float(probabilities[best]))

    def copy_chance(self, matched: int, opinion: float | None) -> float:
        ratio = self._copy_ratio(matched, opinion).value
        return min(_SUREST, _first_guess(matched, opinion) * ratio)

    def learn_copy(self, matched: int, opinion: float | None, right: bool) -> None:
        self._copy_ratio(matched, opinion).add(right, _first_guess(matched, opinion))

    def _copy_ratio(self, matched: int, opinion: float | None) -> HitRatio:
        agreement = -1 if opinion is None else bisect(_PROBABILITY_EDGES, opinion)
        return self._copies[min(matched, 64).bit_length(), agreement]


def _first_guess(matched: int, opinion: float | None) -> float:
    odds = (matched / _EVEN_MATCH) ** 1.3
    if opinion is not None:
        opinion = max(opinion, _LEAST_OPINION)
        odds *= opinion / (1 - opinion) / _SHARED_ODDS
    return odds / (1 + odds)
