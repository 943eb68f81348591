"""The tokens that the target has read, with the handle of its caches and each proposer's state."""

import weakref
from functools import cached_property
from typing import Any

import mlx.core as mx

from ..images.layout import Span
from ..proposers.protocol import Proposer, ProposerState
from ..system.interrupts import uninterrupted
from ..system.memory import array_bytes
from ..target.block import Block, CacheId, Rows
from ..target.target import Target
from .cuts import Cuts
from .prompt import key_of

States = dict[Proposer[Any], ProposerState]


class SavedPoint:
    """A length that a prefix can go back to. It shares the attention KV with that prefix, so it
    holds only while the prefix extends it."""

    def __init__(self, prefix: "Prefix") -> None:
        self.length, self.states = len(prefix.tokens), _copied(prefix.states)
        self.snapshot, self._target = prefix.target.save(prefix.cache), prefix.target
        weakref.finalize(self, prefix.target.free, self.snapshot)

    @cached_property
    def nbytes(self) -> int:
        return self._target.nbytes(self.snapshot) + array_bytes(_arrays(self.states))


class Prefix:
    """What has been read of one sequence, ready to go on from.

    `tokens` says which rows count. The last block stays open, with its refused rows still in the
    caches, until the next pass.

    That delay lets the device start on the next draft while the host drops those rows, and lets
    `cut` take back rows that a caller never received.
    """

    def __init__(self, target: Target, cache: CacheId, states: States) -> None:
        """The target frees `cache` when this prefix is let go."""
        self.tokens: list[int] = []
        self.target, self.cache, self.states = target, cache, states
        self.facts = target.facts(cache)
        self.spans: tuple[Span, ...] = ()  # of its latest prompt's images, read or not
        self.cuts: Cuts | None = None  # of that prompt
        self._block: Block | None = None
        self._is_observed = False  # whether the proposers have the open block's kept rows
        self._may_undo = False
        # Not at exit, where an unfinished reply may still have to complete a caller's cache.
        weakref.finalize(self, target.free, cache).atexit = False

    @property
    def key(self) -> list[int]:
        """As `Prompt.key`, for the tokens that have been read."""
        return key_of(self.tokens, self.spans, self.cuts)

    @property
    def nbytes(self) -> int:
        return self.target.nbytes(self.cache) + array_bytes(_arrays(self.states))

    def extend(self, tokens: list[int], features: mx.array, upcoming: int = 0) -> None:
        """Takes in a chunk that the target has read. `upcoming` more precede the next draft."""
        self.tokens += tokens
        for state in self.states.values():
            state.observe(tokens, features)
        self.settle(upcoming)

    def rows_for(self, block: Block, exact: bool = False) -> Rows:
        """What the target must be told to verify `block` after this prefix."""
        # A step that starts before its anchor is known may never be wanted. Only a caller's cache
        # must then end exactly before it.
        may_undo = block.is_started_early and self.facts.is_callers
        shift = sum(span.shift for span in self.spans)
        return Rows(self.cache, block.tokens, block.parents, shift, may_undo, exact)

    def open(self, block: Block, may_undo: bool = False) -> None:
        """Takes in a verified block, of which no row counts yet.

        With `may_undo`, even its anchor can be taken back.
        """
        self._block, self._is_observed, self._may_undo = block, False, may_undo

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
        close_blocks([self])

    def settle(self, upcoming: int = 0) -> None:
        """Brings the caches up to `tokens`, and leaves no lazy graph on them."""
        self.close_block()
        for state in self.states.values():
            state.catch_up(upcoming)
        self.target.settle(self.cache)
        if self.states:
            mx.eval(_arrays(self.states))

    def save(self) -> SavedPoint:
        self.settle()
        return SavedPoint(self)

    def restore(self, point: SavedPoint) -> None:
        self._block = None
        del self.tokens[point.length :]
        self.target.restore(self.cache, point.snapshot)
        self.states = _copied(point.states)

    def fork(self, point: SavedPoint) -> "Prefix":
        """Another prefix that stands at `point`. This one stays as it is, even inside a block."""
        cache = self.target.fork(self.cache, point.snapshot)
        other = Prefix(self.target, cache, _copied(point.states))
        other.tokens, other.spans, other.cuts = self.tokens[: point.length], self.spans, self.cuts
        return other

    def dump(self, point: SavedPoint) -> list[Any]:
        """All that a prefix at `point` holds but its tokens. No array is copied."""
        states = (state.dump() for state in point.states.values())
        return [self.target.dump(self.cache, point.snapshot), *states]

    def load(self, dump: list[Any], tokens: list[int]) -> None:
        """Takes an empty prefix to where the one with that dump stood. If it holds the target's
        part alone, the drafter sees only the tokens that follow."""
        self.tokens = tokens
        self.target.load(self.cache, dump[0])
        states = dump[1:] or [None] * len(self.states)
        for state, own in zip(self.states.values(), states, strict=True):
            state.load(own, tokens)

    def _end_block(self) -> list[int]:
        """Lets go of the open block. Gives the rows that the target must keep, unless it has
        undone them all."""
        block = self._block
        assert block is not None
        if not block.kept and self._may_undo:
            self.target.undo(self.cache)
        elif not block.kept:
            self.keep([0], [int(block.anchor)])
        self._show_kept_rows()
        self._block = None
        return block.kept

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


def close_blocks(prefixes: list[Prefix]) -> None:
    """Drops the refused rows from the caches of several prefixes of one target, in one go."""
    if still_open := [prefix for prefix in prefixes if prefix._block]:
        with uninterrupted():  # or some layers would be left with refused rows
            kept = {prefix.cache: prefix._end_block() for prefix in still_open}
            still_open[0].target.keep({cache: rows for cache, rows in kept.items() if rows})


def _arrays(states: States) -> list[list[mx.array]]:
    return [state.arrays for state in states.values()]


def _copied(states: States) -> States:
    return {proposer: state.copy() for proposer, state in states.items()}
