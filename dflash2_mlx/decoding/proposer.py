"""The drafter with one sequence's context."""

import copy

import mlx.core as mx

from ..drafter.context import ContextCache
from ..drafter.selector import Lattice
from .pair import Pair

# Plain steps leave features unread. They are read together, in one pass over the weights.
_MOST_UNREAD = 64


class Proposer:
    def __init__(self, pair: Pair) -> None:
        self._pair = pair
        self.context = ContextCache(pair.drafter.config.windows)
        self._unread: list[mx.array] = []

    def extend(self, features: mx.array) -> None:
        """Kept rows. As a rule they are read with the next block."""
        if sum(map(len, self._unread)) >= _MOST_UNREAD:
            mx.async_eval(self.catch_up())
        self._unread.append(features)

    def catch_up(self, upcoming: int = 0) -> list[mx.array]:
        """Reads what is unread, given that `upcoming` rows follow. Gives the arrays to evaluate."""
        if self._unread:
            self._pair.drafter.read(self._take_unread(), self.context, upcoming)
        return self.context.arrays

    def lattice(self, anchor: int, drafts: int) -> Lattice:
        """At least one row must be unread, as it is after any cycle."""
        target, drafter, kernels = self._pair.target, self._pair.drafter, self._pair.kernels
        block = target.embed(mx.array(drafter.block_ids(anchor, drafts)))
        if (scale := target.embedding_scale * drafter.config.input_embedding_scale) != 1:
            block = block.astype(drafter.dtype) * scale
        hidden = drafter(block, self._take_unread(), self.context, kernels)
        return drafter.lattice(hidden, target.logits, anchor, kernels)

    def copy(self) -> "Proposer":
        other = copy.copy(self)
        other.context, other._unread = copy.deepcopy(self.context), list(self._unread)
        return other

    def _take_unread(self) -> mx.array:
        unread, self._unread = self._unread, []
        return mx.concatenate(unread)
