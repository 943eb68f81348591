"""What the planner keeps of one reply."""

from typing import Literal

import numpy as np

from .calibration import Calibration
from .forecast import Forecast, Node

MOST_ROWS = 64
Source = Literal["walk", "tree", "auto", "copy"]
OWN_MEMORY, SHARED_MEMORY, PRIOR = 100, 50, 3.0
HOPE = 0.75


class Outlook:
    """The chances of the drafts that lattices have lately given, by rank."""

    def __init__(self, chances: np.ndarray, weight: float) -> None:
        self.chances, self.weight = chances, weight

    @classmethod
    def hopeful(cls) -> "Outlook":
        ranks = np.arange(1, MOST_ROWS)
        return cls(np.where(ranks < 8, HOPE**ranks, 0.0), 1.0)

    def add(self, chances: list[float]) -> None:
        padded = np.zeros(MOST_ROWS - 1)
        padded[: len(chances)] = chances
        self.weight += 1
        self.chances = self.chances + (padded - self.chances) / self.weight


class Member:
    def __init__(
        self,
        block_size: int | Literal["auto"],
        proposal: Source,
        kinds: tuple[bool, ...],
        calibration: Calibration,
        usual: dict[bool, Outlook],
    ) -> None:
        self.is_auto = block_size == "auto"
        self.most_drafts = (MOST_ROWS if block_size == "auto" else block_size) - 1
        self.uses_drafter = proposal != "copy" and self.most_drafts > 0
        self.is_fixed_walk = proposal == "walk" and not self.is_auto and self.uses_drafter
        self.needs_copies = self.most_drafts > 0 and not self.is_fixed_walk
        self.kinds, self.calibration, self.usual = kinds, calibration, usual
        self.outlooks = {kind: Outlook(usual[kind].chances, PRIOR) for kind in kinds}
        self.undrafted = 0
        self.watched: tuple[Forecast, Node] | None = None

    def saw(self, kind: bool, chances: list[float]) -> None:
        self.outlooks[kind].add(chances)
        self.usual[kind].weight *= 1 - 1 / SHARED_MEMORY
        self.usual[kind].add(chances)
        self.undrafted = 0

    def follow(self, forecast: Forecast, drafted: bool, emitted: list[int]) -> None:
        self.undrafted += len(emitted)
        for outlook in self.outlooks.values():
            outlook.weight *= (1 - 1 / OWN_MEMORY) ** len(emitted)
        if drafted or self.watched is None or len(self.watched[1].path) > 7:
            self.watched = (forecast, Node())
        for token in emitted:
            if self.watched:
                watched, node = self.watched
                following = watched.learn(node, token)
                self.watched = (watched, following) if following else None
