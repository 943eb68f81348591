"""One sequence's rows in one cycle, from their proposal to those that are kept."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple, NewType

import mlx.core as mx
import numpy as np

from ..kernels.forest import chain_of, paths_of

CacheId = NewType("CacheId", int)  # the handle of one sequence's caches


class Rows(NamedTuple):
    """What the target is told of a block."""

    cache: CacheId
    tokens: mx.array  # [rows]
    # For each row, the earlier row that it continues, or -1 for row 0. None for a chain.
    parents: Sequence[int] | None = None
    shift: int = 0  # a row's position minus its index, after the prompt's images
    may_undo: bool = False  # allows `Target.undo`, for which a rotating cache pays a copy
    # Whether each row must have the bits of an exact plain step. The whole pass then has them.
    exact: bool = False

    def lengthened(self, spare: int) -> "Rows":
        """With so many more rows, if that is above 0, which follow the last one."""
        if spare <= 0:
            return self
        count = len(self.tokens)
        parents = self.parents and [*self.parents, *range(count - 1, count - 1 + spare)]
        return self._replace(tokens=mx.pad(self.tokens, (0, spare), "edge"), parents=parents)


class Verified(NamedTuple):
    """What the target's pass gives for a block."""

    logits: mx.array  # [rows, vocab]; each row is for the token after its own
    features: mx.array  # [rows, taps * hidden]
    all_logits: mx.array | None = (
        None  # of a pass that it shared, in which its own begin at `first`
    )
    first: int = 0


@dataclass(eq=False)
class Block:
    """Row 0 is the anchor, and draft i is row i + 1. A block without drafts is a plain step."""

    anchor: int | mx.array  # an array if the block is started before the host has read its anchor
    drafts: mx.array  # [drafts] uint32
    parents: tuple[int, ...] | None = None  # for each row, its parent's row; None for a chain
    candidates: mx.array | None = None  # [drafts, k]: what a walk chose among
    q: mx.array | None = None  # their probabilities, if it sampled; any other token's is zero
    allowed: np.ndarray | None = None  # [rows, vocab / 8] bits: what a grammar lets each row pick
    verified: Verified | None = None  # once the target has passed over it
    kept: list[int] = field(default_factory=list)  # rows: one path from the anchor

    @classmethod
    def of(
        cls,
        anchor: int | mx.array,
        drafts: Sequence[int] = (),
        parents: tuple[int, ...] | None = None,
    ) -> "Block":
        return cls(anchor, mx.array(list(drafts), mx.uint32), parents)

    @classmethod
    def of_paths(cls, anchor: int | mx.array, paths: list[tuple[int, ...]]) -> "Block":
        """A block from each row's drafts, counted from the anchor down. Parents come first."""
        rows = {path: row for row, path in enumerate(paths)}
        parents = [rows[path[:-1]] for path in paths[1:]]
        is_chain = parents == list(range(len(parents)))
        drafts = [path[-1] for path in paths[1:]]
        return cls.of(anchor, drafts, None if is_chain else (-1, *parents))

    @property
    def rows(self) -> int:
        return 1 + len(self.drafts)

    @property
    def is_started_early(self) -> bool:
        return isinstance(self.anchor, mx.array)

    @property
    def tokens(self) -> mx.array:
        """`[rows]` uint32."""
        if isinstance(self.anchor, mx.array):
            return self.anchor.astype(mx.uint32).reshape(1)  # such a block has no drafts
        return mx.concatenate([mx.array([self.anchor], mx.uint32), self.drafts])

    @property
    def logits(self) -> mx.array:
        """`[rows, vocab]`; each row is for the token after its own."""
        assert self.verified is not None
        return self.verified.logits

    @cached_property
    def paths(self) -> list[list[int]]:
        """For each row, the drafts from the anchor down to it, by their index in `drafts`."""
        return [[row - 1 for row in path[1:]] for path in paths_of(self._parents)]

    def child(self, row: int, token: int) -> int | None:
        """The row that holds `token` below `row`. The drafts must have been evaluated."""
        return self._children.get((row, token))

    @cached_property
    def _children(self) -> dict[tuple[int, int], int]:
        rows = enumerate(np.array(self.drafts).tolist(), start=1)
        return {(self._parents[row], token): row for row, token in rows}

    @property
    def _parents(self) -> Sequence[int]:
        return self.parents or chain_of(self.rows)


def joined_logits(blocks: Sequence[Block]) -> mx.array:
    """The blocks' logits end to end. That takes no copy if they were one pass, in this order."""
    verified = [block.verified for block in blocks if block.verified]
    whole, ends = verified[0].all_logits, list(accumulate(block.rows for block in blocks))
    is_in_order = [each.first for each in verified] == [0, *ends[:-1]]
    is_one_pass = all(each.all_logits is whole for each in verified)
    if whole is not None and is_one_pass and is_in_order and len(whole) == ends[-1]:
        return whole
    return mx.concatenate([each.logits for each in verified])
