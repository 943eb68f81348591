"""The tokens that the target has read, with its caches and each proposer's state."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import mlx.core as mx

from ..images.layout import Span, keyed
from ..proposers.protocol import Proposer, ProposerState
from ..system.interrupts import uninterrupted
from ..system.memory import array_bytes
from ..target.block import Block
from ..target.caches.cache import TargetCache

States = dict[Proposer[Any], ProposerState]


@dataclass(frozen=True, eq=False)
class SavedPoint:
    """A length that a prefix can go back to. It shares the attention KV with that prefix, so it
    holds only while the prefix extends it."""

    length: int
    cache: list[Any]
    states: States

    @cached_property
    def nbytes(self) -> int:
        return array_bytes([self.cache, _arrays(self.states)])


class Prefix:
    """What has been read of one sequence, ready to go on from.

    `tokens` says which rows count. The last block stays open, with its refused rows still in the
    caches, until the next pass.

    That delay lets the device start on the next draft while the host drops those rows, and lets
    `cut` take back rows that a caller never received.
    """

    def __init__(self, cache: TargetCache, states: States) -> None:
        self.tokens: list[int] = []
        self.cache, self.states = cache, states
        self._spans: tuple[Span, ...] = ()  # of its latest prompt's images
        self._block: Block | None = None
        self._is_observed = False  # whether the proposers have the open block's kept rows
        self._before_block: list[Any] | None = None

    @property
    def key(self) -> list[int]:
        """As `Prompt.key`, for the tokens that have been read."""
        return keyed(self.tokens, self._spans)

    def set_images(self, spans: tuple[Span, ...]) -> None:
        """Takes all that it must know of a new prompt's images, read or not."""
        self._spans, self.cache.shift = spans, sum(span.shift for span in spans)

    @property
    def nbytes(self) -> int:
        return array_bytes([self.cache.arrays, _arrays(self.states)])

    def extend(self, tokens: list[int], features: mx.array, upcoming: int = 0) -> None:
        """Takes in a chunk that the target has read. `upcoming` more precede the next draft."""
        self.tokens += tokens
        for state in self.states.values():
            state.observe(tokens, features)
        self.settle(upcoming)

    def open(self, block: Block, before: list[Any] | None = None) -> None:
        """Takes in a verified block, of which no row counts yet.

        With `before`, the cache as saved before the pass, even its anchor can be taken back.
        """
        self._block, self._is_observed, self._before_block = block, False, before

    def keep(self, rows: list[int], tokens: list[int]) -> None:
        """Counts more rows of the open block."""
        assert self._block is not None
        self._block.kept += rows
        self.tokens += tokens

    def cut(self, length: int) -> None:
        """Takes back the open block's drafts, as far as they lie past `length`."""
        while self._block and len(self._block.kept) > 1 and len(self.tokens) > length:
            self._block.kept.pop()
            self.tokens.pop()

    def state_of(self, proposer: Proposer[Any]) -> ProposerState:
        """The proposer's state, once it has observed every kept row."""
        self._show_kept_rows()
        return self.states[proposer]

    def close_block(self) -> None:
        """Drops the refused rows from the caches."""
        if (block := self._block) is None:
            return
        assert block.verified is not None
        with uninterrupted():  # or some layers would be left with refused rows
            if not block.kept and self._before_block is not None:
                self.cache.restore(self._before_block)
            else:
                if not block.kept:
                    self.keep([0], [int(block.anchor)])
                self._show_kept_rows()
                block.verified.keep(block.kept)
            self._block = self._before_block = None

    def settle(self, upcoming: int = 0) -> None:
        """Brings the caches up to `tokens`, and leaves no lazy graph on them."""
        self.close_block()
        for state in self.states.values():
            state.catch_up(upcoming)
        mx.eval(self.cache.arrays, _arrays(self.states))

    def save(self) -> SavedPoint:
        self.settle()
        return SavedPoint(len(self.tokens), self.cache.save(), _copied(self.states))

    def restore(self, point: SavedPoint) -> None:
        self._block = self._before_block = None
        del self.tokens[point.length :]
        self.cache.restore(point.cache)
        self.states = _copied(point.states)

    def fork(self, point: SavedPoint) -> "Prefix":
        """Another prefix that stands at `point`. This one stays as it is, even inside a block."""
        other = Prefix(self.cache.fork(point.cache), _copied(point.states))
        other.tokens = self.tokens[: point.length]
        other.set_images(self._spans)
        return other

    def dump(self, point: SavedPoint) -> list[Any]:
        """All that a prefix at `point` holds but its tokens. No array is copied."""
        return [self.cache.fork(point.cache).dump(), *(s.dump() for s in point.states.values())]

    def load(self, dump: list[Any], tokens: list[int]) -> None:
        """Takes an empty prefix to where the one with that dump stood."""
        self.tokens = tokens
        self.cache.load(dump[0])
        for state, own in zip(self.states.values(), dump[1:], strict=True):
            state.load(own, tokens)

    def _show_kept_rows(self) -> None:
        block = self._block
        if not (self.states and block and block.verified and block.kept) or self._is_observed:
            return
        self._is_observed = True
        features, rows = block.verified.features, block.kept
        in_place = rows[-1] == len(rows) - 1
        features = features[: len(rows)] if in_place else features[mx.array(rows)]
        for state in self.states.values():
            state.observe(self.tokens[-len(rows) :], features)


def _arrays(states: States) -> list[list[mx.array]]:
    return [state.arrays for state in states.values()]


def _copied(states: States) -> States:
    return {proposer: state.copy() for proposer, state in states.items()}
