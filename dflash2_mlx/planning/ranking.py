"""Puts one sequence's possible drafts in order, the likeliest first."""

import heapq
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..proposers.copy import Copy
from ..target.block import Block
from .forecast import Forecast, Node


class Ranking(NamedTuple):
    """Drafts in order of chance. A draft is never likelier than its parent, so the first few always
    form a tree. Draft i would be row i + 1 of a block."""

    tokens: list[int]
    parents: list[int]  # rows; the anchor is row 0
    chances: list[float]  # that the whole path down to each is right
    copied: list[bool]  # whether it comes from a copy of earlier text

    @property
    def chain_length(self) -> int:
        """How many of the first drafts form a chain."""
        forks = (draft for draft, parent in enumerate(self.parents) if parent != draft)
        return next(forks, len(self.parents))

    def best(self, count: int) -> "Ranking":
        return Ranking(*(column[:count] for column in self))  # type: ignore[arg-type]

    def as_block(self, anchor: int) -> Block:
        is_chain = self.chain_length == len(self.tokens)
        return Block.of(anchor, self.tokens, None if is_chain else (-1, *self.parents))

    def chances_by_depth(
        self, drafted: int, depths: Sequence[int], fade: float = 1.0
    ) -> list[Sequence[float]]:
        """Estimates `chances` for each of `depths`, when the drafter went `drafted` deep.

        For a smaller depth, the deeper drafts are left out. For a greater one, the chain is assumed
        to go on being right as often as it has so far, times `fade` at each step.
        """
        if len(depths) == 1:  # the depth that was drafted; the device is waiting, so be quick
            return [self.chances]
        by_row = [0]
        for parent in self.parents:
            by_row.append(by_row[parent] + 1)
        levels, chances = np.array(by_row[1:], int), np.array(self.chances)
        copied = np.array(self.copied, bool)
        last = chances[levels == drafted].max(initial=0.0)
        per_step = fade * last ** (1 / drafted)
        first_unseen = max(*by_row, drafted) + 1  # a copy may have gone on past the chain
        seen = (chances[(levels <= depth) | copied].tolist() for depth in depths)
        steps = (range(first_unseen - drafted, depth + 1 - drafted) for depth in depths)
        guessed = ([last * per_step**step for step in own] for own in steps)
        return [sorted(a + b, reverse=True) for a, b in zip(seen, guessed, strict=True)]


NO_DRAFTS = Ranking([], [], [], [])


def rank(
    forecast: Forecast, most: int, deepest: int, branches: bool, least_chance: float = 0.0
) -> Ranking:
    """The `most` likeliest drafts, none deeper than `deepest` or less likely than `least_chance`.

    They form a tree if `branches`, and otherwise a chain.
    """
    ranking, node, chance = Ranking([], [], [], []), Node(), 1.0
    paths = [node.path]  # by row
    frontier: list[tuple[float, int, int, int | None, Copy | None]] = []  # a heap
    for row in range(most):
        if not branches:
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
