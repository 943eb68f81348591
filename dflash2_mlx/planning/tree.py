"""The likeliest drafts of a forecast, best first, so that each prefix of the list is a tree."""

import heapq
from typing import NamedTuple

from ..proposers.copy import Copy
from .forecast import Forecast, Node


class Drafts(NamedTuple):
    """One sequence's drafts for one pass. With no tokens, it takes a plain row."""

    tokens: list[int]
    parents: tuple[int, ...] | None = None  # for each row, the anchor's first; None for a chain


class Ranking(NamedTuple):
    """Drafts in order of chance. A parent is likelier than its child, so it comes earlier."""

    tokens: list[int]
    parents: list[int]  # rows; the anchor is row 0
    chances: list[float]  # that the whole path down to each is right
    copied: list[bool]  # whether a copy gave it

    @property
    def unbranched(self) -> int:
        """How many of the first drafts form a chain."""
        forks = (draft for draft, parent in enumerate(self.parents) if parent != draft)
        return next(forks, len(self.parents))

    def best(self, count: int) -> Drafts:
        if count <= self.unbranched:
            return Drafts(self.tokens[:count])
        return Drafts(self.tokens[:count], (-1, *self.parents[:count]))


def grow(
    forecast: Forecast, most: int, deepest: int, branching: bool, least_chance: float = 0.0
) -> Ranking:
    """Up to `most` drafts, none under `least_chance`. Without `branching`, they form a chain."""
    ranking, node, chance = Ranking([], [], [], []), Node(), 1.0
    paths = [node.path]  # by row
    frontier: list[tuple[float, int, int, int | None, Copy | None]] = []
    for row in range(most):
        if not branching:
            frontier.clear()
        if len(node.path) < deepest:
            successors = forecast.successors(node, chance, least_chance)
            for token, (path_chance, slot, copied) in successors.items():
                heapq.heappush(frontier, (-path_chance, row, token, slot, copied))
        if not frontier:
            break
        negated, parent, token, slot, copied = heapq.heappop(frontier)
        node, chance = Node((*paths[parent], token), slot, copied), -negated
        paths.append(node.path)
        ranking.tokens.append(token)
        ranking.parents.append(parent)
        ranking.chances.append(chance)
        ranking.copied.append(copied is not None)
    return ranking
