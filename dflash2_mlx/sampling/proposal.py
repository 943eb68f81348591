"""The drafts of one block: a chain, or a tree."""

from dataclasses import dataclass
from functools import cached_property

import mlx.core as mx
import numpy as np


@dataclass(frozen=True)
class Proposal:
    """Row 0 of a block is the anchor, and draft i is row i + 1."""

    tokens: mx.array  # [drafts] uint32
    parents: tuple[int, ...] | None = None  # for each row, its parent's row; None for a chain
    # For the rejection rule, if the drafts were sampled. Both are [drafts, k].
    candidates: mx.array | None = None
    q: mx.array | None = None  # of the candidates; any other token's is zero
    allowed: np.ndarray | None = None  # [1 + drafts, vocab] bool: what a grammar lets each row pick

    @classmethod
    def certain(cls, tokens: list[int], parents: tuple[int, ...] | None = None) -> "Proposal":
        """With no tokens, a plain step."""
        return cls(mx.array(tokens, mx.uint32), parents)

    @classmethod
    def of_paths(cls, paths: list[tuple[int, ...]]) -> "Proposal":
        """Each row as the tokens from the anchor down to it, parents first."""
        rows = {path: row for row, path in enumerate(paths)}
        parents = [rows[path[:-1]] for path in paths[1:]]
        is_chain = parents == list(range(len(parents)))
        return cls.certain([path[-1] for path in paths[1:]], None if is_chain else (-1, *parents))

    def __len__(self) -> int:
        return len(self.tokens)

    @cached_property
    def paths(self) -> list[list[int]]:
        """For each row, the drafts from the anchor down to it, by their index in `tokens`."""
        paths: list[list[int]] = [[]]
        for draft in range(len(self)):
            paths.append([*paths[self._parent(draft + 1)], draft])
        return paths

    def child(self, row: int, token: int) -> int | None:
        """The row that holds `token` below `row`. The tokens must have been evaluated."""
        return self._children.get((row, token))

    def distribution(self) -> tuple[mx.array, mx.array]:
        """Candidates and q; a draft that was not sampled is its own only candidate."""
        if self.candidates is None or self.q is None:
            return self.tokens[:, None], mx.array(np.ones((len(self), 1), np.float32))
        return self.candidates, self.q

    @cached_property
    def _children(self) -> dict[tuple[int, int], int]:
        rows = enumerate(np.array(self.tokens).tolist(), start=1)
        return {(self._parent(row), token): row for row, token in rows}

    def _parent(self, row: int) -> int:
        return row - 1 if self.parents is None else self.parents[row]
