"""From the drafter's probabilities and a copy's length to the chance that a draft is right."""

from collections import defaultdict

_SUREST = 0.99
_MEMORY = 50  # in observations
# The first guess at a copy: even odds after a match of four tokens, rising with its length.
_EVEN_MATCH, _ODDS_POWER = 4, 1.3
# The drafter's chance for a copied token that says nothing for or against it, and its lowest.
_NEUTRAL_OPINION, _LOWEST_OPINION = 0.15, 0.025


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
    """Corrects stated chances by how often they have lately come true.

    An `opinion` is the drafter's chance for a copied token, or None where it did not draft.
    """

    def __init__(self) -> None:
        self._drafter = _HitRatio()
        self._copies: dict[tuple[int, bool], _HitRatio] = defaultdict(_HitRatio)

    @property
    def trust(self) -> float:
        """The factor on the drafter's probabilities. For a useless drafter it soon nears 0."""
        return min(self._drafter.value, _SUREST)

    def learn_favourite(self, probability: float, right: bool) -> None:
        """The drafter's likeliest token had `probability`."""
        self._drafter.add(right, probability)

    def copy_chance(self, matched: int, opinion: float | None) -> float:
        ratio = self._copy_ratio(matched, opinion).value
        return min(_first_guess(matched, opinion) * ratio, _SUREST)

    def learn_copy(self, matched: int, opinion: float | None, right: bool) -> None:
        self._copy_ratio(matched, opinion).add(right, _first_guess(matched, opinion))

    def _copy_ratio(self, matched: int, opinion: float | None) -> _HitRatio:
        """One for each doubling of the match, with the drafter and without."""
        return self._copies[matched.bit_length(), opinion is None]


def _first_guess(matched: int, opinion: float | None) -> float:
    """The match and the drafter are two witnesses, so their odds multiply."""
    odds = (matched / _EVEN_MATCH) ** _ODDS_POWER
    if opinion is not None:
        odds *= _odds(max(opinion, _LOWEST_OPINION)) / _odds(_NEUTRAL_OPINION)
    return odds / (1 + odds)


def _odds(chance: float) -> float:
    return chance / (1 - chance)
