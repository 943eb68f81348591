"""The likeliest drafts of a forecast, best first, so that each prefix of the list is a tree."""

import heapq
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, count

from ..sampling.proposal import Proposal
from .forecast import Forecast, Place


@dataclass(frozen=True)
class Drafts:
    tokens: list[int]
    parents: list[int]  # rows; the anchor is row 0
    chances: list[float]  # that the whole path down to each is right

    @cached_property
    def expected(self) -> list[float]:
        """The tokens that a cycle is expected to emit, by its number of drafts."""
        return list(accumulate(self.chances, initial=1.0))

    def branches(self, drafts: int) -> bool:
        return self.parents[:drafts] != list(range(drafts))

    def proposal(self, drafts: int) -> Proposal:
        parents = (-1, *self.parents[:drafts]) if self.branches(drafts) else None
        return Proposal.certain(self.tokens[:drafts], parents)


def grow(forecast: Forecast, most: int, deepest: float, branching: bool, floor: float) -> Drafts:
    """Up to `most` drafts, none with a chance under `floor`. Without `branching`, a chain."""
    drafts, order = Drafts([], [], []), count()
    frontier: list[tuple[float, int, int, Place]] = []
    place, chance = Place(), 1.0
    while len(drafts.tokens) < most:
        if not branching:
            frontier.clear()
        for step in (
            forecast.steps(place, floor and floor / chance) if place.depth < deepest else ()
        ):
            entry = (-chance * step.chance, next(order), len(drafts.tokens), step.place)
            heapq.heappush(frontier, entry)
        if not frontier:
            break
        negated, _, parent, place = heapq.heappop(frontier)
        chance = -negated
        drafts.tokens.append(place.path[-1])
        drafts.parents.append(parent)
        drafts.chances.append(chance)
    return drafts
