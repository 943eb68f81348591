"""Drafts from the context: what followed the latest tokens when they occurred before."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self, cast

import mlx.core as mx

from .protocol import DraftRequest

# The longest run that has occurred before is used, at its latest occurrence.
_RUN_LENGTHS = (12, 4, 2)
_LONGEST_MATCH = 64

Path = tuple[int, ...]  # drafts that follow the anchor


class Copy(NamedTuple):
    token: int
    source: int  # where it stood
    matched: int  # how many of the latest tokens stood before it too


class _Runs:
    """A text, and where each short run of its tokens last ended."""

    def __init__(self) -> None:
        self.tokens: list[int] = []
        self.ends: dict[int, int] = {}  # the hash of a run, to the position after it
        self._replaced: list[int] = []  # for each write to `ends` the value before it, or 0

    def extend(self, tokens: list[int]) -> None:
        for token in tokens:
            self.tokens.append(token)
            for key in self._keys(end := len(self.tokens)):
                self._replaced.append(self.ends.get(key, 0))
                self.ends[key] = end

    def beginning(self, length: int) -> "_Runs":
        """A new index of the first `length` tokens, by redoing those or undoing the rest."""
        other = _Runs()
        if 2 * length < len(self.tokens):
            other.extend(self.tokens[:length])
            return other
        other.tokens, other.ends = self.tokens[:length], self.ends.copy()
        other._replaced = self._replaced.copy()
        for end in range(len(self.tokens), length, -1):
            for key in reversed(self._keys(end)):
                if earlier := other._replaced.pop():
                    other.ends[key] = earlier
                else:
                    del other.ends[key]
        return other

    def _keys(self, end: int) -> list[int]:
        return [hash(tuple(self.tokens[end - n : end])) for n in _RUN_LENGTHS if n <= end]


@dataclass(frozen=True)
class Copies:
    """What the context suggests after the anchor and any path. A lookup takes constant time."""

    _runs: _Runs
    _length: int  # of the context; the runs may grow past it while these copies are in use
    _anchor: int
    _placeholder: int | None = None  # an image's, at which a copy ends

    def find(self, path: Path) -> Copy | None:
        tokens, length = self._runs.tokens, self._length
        latest = (*tokens[max(length - _LONGEST_MATCH, 0) : length], self._anchor, *path)
        for run_length in _RUN_LENGTHS:
            end = self._runs.ends.get(hash(latest[-run_length:]), 0)
            if 0 < end <= length:
                before = tokens[max(end - _LONGEST_MATCH, 0) : end]
                return self._copy_at(end, path, _common_ending(before, latest))
        return None

    def follow(self, copy: Copy, path: Path) -> Copy | None:
        """The next token of `copy`, with which `path` ends."""
        return self._copy_at(copy.source + 1, path, copy.matched + 1)

    def _copy_at(self, source: int, path: Path, matched: int) -> Copy | None:
        token = self._token_at(source, path)
        return None if token == self._placeholder else Copy(token, source, matched)

    def _token_at(self, position: int, path: Path) -> int:
        """The token at a position of the context, or of the anchor and `path` after it. So a copy
        that runs past the context loops through its own drafts."""
        if position < self._length:
            return self._runs.tokens[position]
        return (self._anchor, *path)[position - self._length]


@dataclass
class CopyIndex:
    """The index of one sequence's context. Saved points share it until their texts part."""

    _runs: _Runs
    _length: int = 0

    def observe(self, tokens: list[int], features: mx.array | None = None) -> None:
        self._own_runs().extend(tokens)
        self._length += len(tokens)

    def catch_up(self, upcoming: int = 0) -> None:
        """Nothing is put off."""

    def copy(self) -> Self:
        return type(self)(self._runs, self._length)

    def dump(self) -> None:
        """The index is built again from the tokens."""

    def load(self, dump: None, tokens: list[int]) -> None:
        self.observe(tokens)

    @property
    def arrays(self) -> list[mx.array]:
        return []

    def copies(self, anchor: int, placeholder: int | None = None) -> Copies:
        return Copies(self._own_runs(), self._length, anchor, placeholder)

    def _own_runs(self) -> _Runs:
        if len(self._runs.tokens) > self._length:
            self._runs = self._runs.beginning(self._length)
        return self._runs


class CopyProposer:
    layer_ids: tuple[int, ...] = ()

    def __init__(self, placeholder: int | None = None) -> None:
        """`placeholder` is the token of an image's rows, which is never copied."""
        self._placeholder = placeholder

    def new_state(self) -> CopyIndex:
        return CopyIndex(_Runs())

    def draft(self, requests: Sequence[DraftRequest]) -> list[Copies]:
        """What each context suggests.

        Copies are looked up as a tree grows, so the depth is left to the planner.
        """
        return [
            cast(CopyIndex, state).copies(anchor, self._placeholder)
            for state, anchor, *_ in requests
        ]


def _common_ending(first: list[int], second: Path) -> int:
    limit = min(len(first), len(second))
    return next((n for n in range(limit) if first[-1 - n] != second[-1 - n]), limit)
