"""The likeliest drafts of a forecast, best first, so that each prefix of the list is a tree."""

import heapq
from dataclasses import dataclass, field
from typing import NamedTuple

from .forecast import Forecast, Node


class Drafts(NamedTuple):
    """One sequence's drafts for one pass. With no tokens, it takes a plain row."""

    tokens: list[int]
    parents: tuple[int, ...] | None = None  # for each row, the anchor's first; None for a chain


@dataclass
class Ranking:
    """Drafts in order of chance. A parent is likelier than its child, so it comes earlier."""

    tokens: list[int] = field(default_factory=list)
    parents: list[int] = field(default_factory=list)  # rows; the anchor is row 0
    chances: list[float] = field(default_factory=list)  # that the whole path to each is right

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
    ranking, nodes, chances = Ranking(), [Node()], [1.0]
    # Each row has only its likeliest unused successor here: (-chance, row, the successor's rank).
    frontier: list[tuple[float, int, int]] = []

    def offer(row: int, rank: int) -> None:
        if len(nodes[row].path) < deepest:
            successors = forecast.successors(nodes[row])
            if rank < len(successors):
                heapq.heappush(frontier, (-chances[row] * successors[rank][0], row, rank))

    offer(0, 0)
    while frontier and len(ranking.tokens) < most and -frontier[0][0] >= least_chance:
        negated, parent, rank = heapq.heappop(frontier)
        _, token, slot, copied = forecast.successors(nodes[parent])[rank]
        nodes.append(Node((*nodes[parent].path, token), slot, copied))
        chances.append(-negated)
        ranking.tokens.append(token)
        ranking.parents.append(parent)
        offer(len(nodes) - 1, 0)
        if branching:
            offer(parent, rank + 1)
    ranking.chances = chances[1:]
    return ranking
