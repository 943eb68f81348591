"""The tokens that target and drafter have read, with both their caches."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from ..drafter.selector import Lattice
from ..sampling.proposal import Proposal
from ..system.interrupts import uninterrupted
from ..system.memory import array_bytes
from ..target.caches.cache import TargetCache
from ..target.target import Target, Verified
from .pair import Pair
from .proposer import Proposer


@dataclass(frozen=True, eq=False)
class SavedPoint:
    """Shares the attention KV with its prefix, so it holds only while that prefix extends it."""

    length: int
    target: list[Any]
    proposer: Proposer | None

    @cached_property
    def nbytes(self) -> int:
        return _nbytes(self.target, self.proposer)


@dataclass
class _OpenBlock:
    """The last pass, until the target has dropped its refused rows."""

    verified: Verified
    rows: list[int]  # the kept ones
    fed: bool = False  # whether the drafter has their features
    before: list[Any] | None = None  # the target's state, if even row 0 may be taken back


class Prefix:
    """`tokens` says which rows count; the caches follow when they are next needed.

    That delay lets the GPU start on the next draft while the host drops the refused rows,
    and lets `cut` take back rows of the last block that a caller never received.
    """

    def __init__(self, model: nn.Module, cache: TargetCache, pair: Pair | None) -> None:
        self.tokens: list[int] = []
        self.pair = pair
        self._model = model
        self.start = cache.start  # the position of `tokens[0]`; a caller's cache may hold more
        self._target = Target(model, cache, pair.drafter.config.target_layer_ids if pair else ())
        self._proposer = Proposer(pair) if pair else None
        self._block: _OpenBlock | None = None

    @property
    def deepest_draft(self) -> float:
        """Rows on both sides of the point where the KV cache is quantized cannot share a pass."""
        room = self._target.cache.unquantized_rows - len(self.tokens)
        return room - 1 if room > 0 else float("inf")

    @property
    def target_arrays(self) -> list[Any]:
        return self._target.cache.arrays

    @property
    def nbytes(self) -> int:
        return _nbytes(self.target_arrays, self._proposer)

    def read(self, tokens: list[int], upcoming: int = 0) -> None:
        """A chunk of the prompt; `upcoming` more tokens are read before the next draft."""
        self.close_block()
        features = self._target.read(mx.array(tokens))
        self.tokens += tokens
        if self._proposer:
            self._proposer.extend(features)
        self.settle(upcoming)

    def lattice(self, anchor: int, drafts: int) -> Lattice:
        assert self._proposer is not None
        self._feed_drafter()
        return self._proposer.lattice(anchor, drafts)

    def verify(self, anchor: int, proposal: Proposal) -> mx.array:
        """Logits `[1 + drafts, vocab]`. The anchor's row counts at once, the others by `keep`."""
        block = mx.concatenate([mx.array([anchor], mx.uint32), proposal.tokens])
        logits = self._open_block(block, proposal.parents).verified.logits
        self.tokens.append(anchor)
        return logits

    def keep(self, drafts: list[int], rows: list[int]) -> None:
        assert self._block is not None
        self.tokens += drafts
        self._block.rows += rows

    def step_ahead(self, token: mx.array) -> mx.array:
        """A plain step on a token that the host has yet to read, and must then put last in
        `tokens`."""
        self.close_block()
        cache = self._target.cache
        before = cache.save() if cache.is_callers else None  # a rotating cache pays a copy for it
        with uninterrupted():
            block = self._open_block(token.astype(mx.uint32).reshape(1), None)
            block.before = before
            self.tokens.append(-1)
        return block.verified.logits

    def cut(self, length: int) -> None:
        """Takes back rows of the last block, as far as they lie past `length`."""
        if self._block and self._block.before is not None and len(self.tokens) > length:
            self._target.cache.restore(self._block.before)
            self._block = None
            self.tokens.pop()
        while self._block and len(self._block.rows) > 1 and len(self.tokens) > length:
            self._block.rows.pop()
            self.tokens.pop()

    def close_block(self) -> None:
        self._feed_drafter()
        if block := self._block:
            with uninterrupted():  # or some layers would be left with refused rows
                self._block = None
                block.verified.keep(block.rows)

    def settle(self, upcoming: int = 0) -> None:
        """Brings the caches up to `tokens`, and leaves no lazy graph on them."""
        self.close_block()
        context = self._proposer.catch_up(upcoming) if self._proposer else []
        mx.eval(self.target_arrays, context)

    def save(self) -> SavedPoint:
        self.settle()
        proposer = self._proposer.copy() if self._proposer else None
        return SavedPoint(len(self.tokens), self._target.cache.save(), proposer)

    def restore(self, point: SavedPoint) -> None:
        self._block = None
        del self.tokens[point.length :]
        self._target.cache.restore(point.target)
        self._proposer = point.proposer.copy() if point.proposer else None

    def fork(self, point: SavedPoint) -> "Prefix":
        """Another prefix that stands at `point`. This one stays as it is, even inside a block."""
        other = Prefix(self._model, self._target.cache.fork(point.target), self.pair)
        other.tokens = self.tokens[: point.length]
        other._proposer = point.proposer.copy() if point.proposer else None
        return other

    def _open_block(self, tokens: mx.array, parents: tuple[int, ...] | None) -> _OpenBlock:
        self.close_block()
        self._block = _OpenBlock(self._target.verify(tokens, parents), [0])
        return self._block

    def _feed_drafter(self) -> None:
        if self._proposer and (block := self._block) and not block.fed:
            block.fed = True
            features, rows = block.verified.features, block.rows
            in_place = rows[-1] == len(rows) - 1
            self._proposer.extend(features[: len(rows)] if in_place else features[mx.array(rows)])


def _nbytes(target: list[Any], proposer: Proposer | None) -> int:
    return array_bytes([target, proposer.context.arrays if proposer else []])
