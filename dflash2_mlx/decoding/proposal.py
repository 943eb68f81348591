"""Drafts for one block, and the drafter as their source."""

import copy
from dataclasses import dataclass

import mlx.core as mx
import numpy as np

from ..drafter.context import ContextCache
from .noise import Noise
from .pair import Pair


@dataclass(frozen=True)
class Proposal:
    tokens: mx.array  # [drafts] uint32
    candidates: mx.array  # [drafts, k]: the tokens that each draft was drawn from
    q: mx.array  # [drafts, k] float32: their probabilities; any other token's is zero

    @classmethod
    def certain(cls, tokens: mx.array | list[int]) -> "Proposal":
        """Drafts that were not sampled. With no tokens, a plain step."""
        drafts = mx.array(tokens, mx.uint32) if isinstance(tokens, list) else tokens
        return cls(drafts, drafts[:, None], mx.array(np.ones((len(tokens), 1), np.float32)))


class Proposer:
    """The drafter with one sequence's context."""

    def __init__(self, pair: Pair) -> None:
        self._pair = pair
        self.context = ContextCache(pair.drafter.config.windows)

    def read(self, features: mx.array, upcoming: int = 0) -> None:
        self._pair.drafter.read(features, self.context, upcoming)

    def propose(
        self, features: mx.array, anchor: int, drafts: int, temperature: float, noise: Noise
    ) -> Proposal:
        """`features` are the context's newest rows, which have not been read yet."""
        target, drafter, kernels = self._pair.target, self._pair.drafter, self._pair.kernels
        block = target.embed(mx.array(drafter.block_ids(anchor, drafts)))
        if (scale := target.embedding_scale * drafter.config.input_embedding_scale) != 1:
            block = block.astype(drafter.dtype) * scale
        hidden = drafter(block, features, self.context, kernels)
        lattice = drafter.lattice(hidden, target.logits, anchor, kernels)

        # Without a selector, rows sampled alone rarely fit together: the best token does better.
        sampled = temperature > 0 and drafter.config.selector_rank > 0
        shape = lattice.candidates.shape
        gumbel = noise.gumbel(shape) if sampled else mx.array(np.zeros(shape, np.float32))
        path, q = kernels.walk(
            lattice.scores, lattice.candidates, gumbel, mx.array([temperature if sampled else 1.0])
        )
        return Proposal(path, lattice.candidates, q) if sampled else Proposal.certain(path)

    def copy(self) -> "Proposer":
        other = copy.copy(self)
        other.context = copy.deepcopy(self.context)
        return other
