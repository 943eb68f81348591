"""How deep a drafter may draft, what that costs, and what another depth would have given."""

from typing import NamedTuple

import numpy as np

from .tree import Ranking

_STEPWISE_DEPTHS = (1, 2, 3, 4, 6, 8)


class Reach(NamedTuple):
    depth: int = 0  # the most; 0 with no drafter
    is_stepwise: bool = False  # whether each draft takes a pass; if not, one pass gives them all

    @property
    def choices(self) -> list[int]:
        """The depths to weigh. A block's drafter does best at its trained depth, for one price."""
        shallower = [d for d in _STEPWISE_DEPTHS if d < self.depth] if self.is_stepwise else []
        return [*shallower, self.depth]

    def passes(self, depth: int) -> int:
        return depth if self.is_stepwise else min(depth, 1)


def chances_by_depth(ranking: Ranking, drafted: int, depths: list[int]) -> list[np.ndarray]:
    """What a ranking's chances would be if its chain were not `drafted` deep but each of `depths`.

    For less, the deeper drafts are left out. For more, the chain is taken to go on at its own rate.
    """
    by_row = [0]
    for parent in ranking.parents:
        by_row.append(by_row[parent] + 1)
    levels, chances = np.array(by_row[1:], int), np.array(ranking.chances)
    copied = np.array(ranking.copied, bool)
    rate = chances[levels == drafted].max(initial=0.0) ** (1 / drafted)
    unseen = max(*by_row, drafted) + 1  # a copy may have gone on past the chain
    seen = (chances[(levels <= depth) | copied] for depth in depths)
    guessed = (rate ** np.arange(unseen, depth + 1) for depth in depths)
    return [-np.sort(-np.concatenate(both)) for both in zip(seen, guessed, strict=True)]
