"""One sequence's way through a grammar: which drafts get a row, and what each row may pick."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from llguidance import LLMatcher

from ..errors import DFlashError
from ..target.block import Block
from .grammar import Grammar, brief


class _Row(NamedTuple):
    path: tuple[int, ...]  # the drafts from the anchor down to it
    allowed: np.ndarray  # [vocab] bool, for the token after it


class Guide:
    def __init__(self, grammar: Grammar, end_tokens: frozenset[int]) -> None:
        self._matcher, self._vocab_size = grammar.matcher.deep_copy(), grammar.vocab_size
        self._awaited, self._end_tokens = grammar.starts_after, end_tokens
        # A reply that ended before the grammar starts would have no answer.
        self._before_start = ~np.isin(np.arange(self._vocab_size), list(end_tokens))
        # A copy that has read some drafts. After a rollback, llguidance can give a stale mask.
        self._trial: tuple[tuple[int, ...], LLMatcher] | None = None

    @property
    def has_started(self) -> bool:
        return self._awaited is None

    def revise(self, block: Block, most: int, deepest: int) -> Block:
        """The block without the drafts that the grammar forbids, and with those that it forces, up
        to `most` in all. It waits for drafts that are still on the device."""
        drafts = np.array(block.drafts).tolist()
        rows: dict[tuple[int, ...], _Row] = {(): self._row(())}

        def add(path: tuple[int, ...] | None) -> None:
            """A row, and then what is forced after it: that is just as likely to be reached."""
            while path and path not in rows and len(rows) <= most and len(path) <= deepest:
                parent, token = rows.get(path[:-1]), path[-1]
                if parent is None or not parent.allowed[token] or token in self._end_tokens:
                    return
                rows[path] = self._row(path)
                path = _forced(rows[path])

        add(_forced(rows[()]))
        most = min(most, len(rows) - 1 + len(drafts))  # the planner chose the rest of the size
        for indices in block.paths[1:]:
            add(tuple(drafts[index] for index in indices))
        allowed = np.stack([row.allowed for row in rows.values()])
        return replace(
            Block.of_paths(block.anchor, list(rows)), allowed=allowed, verified=block.verified
        )

    def commit(self, tokens: list[int]) -> None:
        read = self._constrained(tuple(token for token in tokens if token not in self._end_tokens))
        self._matcher.consume_tokens(list(read or ()))
        self._trial = None
        if self._awaited in tokens:
            self._awaited = None

    def _row(self, path: tuple[int, ...]) -> _Row:
        if (constrained := self._constrained(path)) is None:
            return _Row(path, self._before_start)
        matcher = self._after(constrained)
        bits = np.frombuffer(matcher.compute_bitmask(), np.uint8)
        if matcher.is_error():
            fault = brief(matcher.get_error())
            raise DFlashError(f"The schema could not be followed: {fault}. Simplify it.")
        return _Row(path, np.unpackbits(bits, count=self._vocab_size, bitorder="little").view(bool))

    def _constrained(self, path: tuple[int, ...]) -> tuple[int, ...] | None:
        """The part that the grammar covers; None if it has not started by the end."""
        if self._awaited is None:
            return path
        return path[path.index(self._awaited) + 1 :] if self._awaited in path else None

    def _after(self, path: tuple[int, ...]) -> LLMatcher:
        if not path:
            return self._matcher
        if self._trial is None or path[: len(self._trial[0])] != self._trial[0]:
            self._trial = ((), self._matcher.deep_copy())
        read, matcher = self._trial
        matcher.consume_tokens(list(path[len(read) :]))
        self._trial = (path, matcher)
        return matcher


def _forced(row: _Row) -> tuple[int, ...] | None:
    return (*row.path, int(row.allowed.argmax())) if np.count_nonzero(row.allowed) == 1 else None
