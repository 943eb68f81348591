"""Turns the drafter's probability, or the length of a copy's match, into the chance that a draft is
right. Both are corrected by how often they have lately been right."""

import math
from collections import defaultdict

_HIGHEST_CHANCE = 0.99
_MEMORY = 50  # roughly how many of the latest observations count
# Before any evidence, a copy has even odds after a match of four tokens, and better after more.
_EVEN_MATCH, _ODDS_POWER = 4, 1.3
# Above this chance the drafter speaks for a copied token, and below it against.
_NEUTRAL_DRAFTER_CHANCE = 0.15
_LOWEST_DRAFTER_CHANCE = 0.025  # so that the drafter alone cannot rule a copy out


class _HitRatio:
    """Hits over expected hits. It is 1 until there is evidence, and old evidence fades."""

    def __init__(self) -> None:
        self._hits = self._expected = 0.0
        self.value = 1.0

    def add(self, hit: bool, chance: float) -> None:
        fade = 1 - 1 / _MEMORY
        self._hits = fade * self._hits + hit
        self._expected = fade * self._expected + chance
        self.value = (self._hits + 1) / (self._expected + 1)


class Calibration:
    """How often the drafter and the copies have been right, against how often they should have.

    For a copy, `matched` is how many of the latest tokens also stood before the copied one.
    `drafter_chance` is the drafter's chance for that same token, or None if it drafted none there.
    """

    def __init__(self, trained_depth: float = math.inf) -> None:
        """Drafts deeper than `trained_depth` are counted apart."""
        self._trained_depth = trained_depth
        self._drafter, self._deep = _HitRatio(), _HitRatio()
        self._copies: dict[tuple[int, bool], _HitRatio] = defaultdict(_HitRatio)

    @property
    def trust(self) -> float:
        """The factor on the drafter's probabilities. For a useless drafter it soon nears 0."""
        return min(self._drafter.value, _HIGHEST_CHANCE)

    @property
    def deep_trust(self) -> float:
        """A further factor past the trained depth, where the drafter may be sure and wrong."""
        return min(self._deep.value, 1.0)

    def trust_at(self, depth: int) -> float:
        return self.trust * self.deep_trust if depth > self._trained_depth else self.trust

    def learn_drafter(self, depth: int, probability: float, right: bool) -> None:
        """Counts whether the drafter's likeliest token, which had `probability`, was right."""
        if depth > self._trained_depth:
            self._deep.add(right, probability * self.trust)
        else:
            self._drafter.add(right, probability)

    def copy_chance(self, matched: int, drafter_chance: float | None) -> float:
        ratio = self._copy_ratio(matched, drafter_chance).value
        return min(_uncorrected_chance(matched, drafter_chance) * ratio, _HIGHEST_CHANCE)

    def learn_copy(self, matched: int, drafter_chance: float | None, right: bool) -> None:
        chance = _uncorrected_chance(matched, drafter_chance)
        self._copy_ratio(matched, drafter_chance).add(right, chance)

    def _copy_ratio(self, matched: int, drafter_chance: float | None) -> _HitRatio:
        """Copies are counted apart for each doubling of the match, with and without the drafter."""
        return self._copies[matched.bit_length(), drafter_chance is None]


def _uncorrected_chance(matched: int, drafter_chance: float | None) -> float:
    """A copy's chance. The match and the drafter count as independent, so their odds multiply."""
    odds = (matched / _EVEN_MATCH) ** _ODDS_POWER
    if drafter_chance is not None:
        odds *= _odds(max(drafter_chance, _LOWEST_DRAFTER_CHANCE)) / _odds(_NEUTRAL_DRAFTER_CHANCE)
    return odds / (1 + odds)


def _odds(chance: float) -> float:
    return chance / (1 - chance)
