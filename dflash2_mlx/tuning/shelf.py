"""The examples that wait to be learned, and the choice of the next."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from .examples import Example
from .student import Student


@dataclass(eq=False)
class Shelved:
    fetch: Callable[[], Example]  # from memory or from a file
    tokens: int
    passes: float = 0.0  # how often each of its tokens has been a draft's label, on average


class Shelf:
    def __init__(self) -> None:
        self.items: list[Shelved] = []
        self._random = np.random.default_rng(0)

    @property
    def tokens(self) -> int:
        return sum(item.tokens for item in self.items)

    @property
    def passes(self) -> float:
        """The mean over all its tokens. An empty shelf has nothing left to teach."""
        studied = sum(item.passes * item.tokens for item in self.items)
        return studied / self.tokens if self.items else np.inf

    def teach(self, student: Student, pace: float) -> None:
        """One step, more likely on an example that is long or has been studied little."""
        passes = np.array([item.passes for item in self.items])
        odds = np.exp(2 * (passes.min() - passes)) * [item.tokens for item in self.items]
        item = self.items[self._random.choice(len(odds), p=odds / odds.sum())]
        student.step(item.fetch(), pace)
        item.passes += min(student.blocks / item.tokens, 1) * student.drafter.config.drafts
