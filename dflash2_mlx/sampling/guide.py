"""One sequence's way through a grammar: which drafts get a row, and what each row may pick."""

from dataclasses import replace
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from ..errors import DFlashError
from ..overlap import common_length
from ..target.block import Block
from .grammar import Grammar, brief

_Path = tuple[int, ...]  # drafts, from the anchor down


class _Row(NamedTuple):
    path: _Path
    bits: np.ndarray  # [vocab / 8] uint8, lowest bit first: the tokens that may follow it

    def allows(self, token: int) -> bool:
        return token < 8 * len(self.bits) and bool(self.bits[token // 8] >> token % 8 & 1)

    @property
    def forced(self) -> _Path | None:
        """Its path and the next token, if only one may follow."""
        if np.count_nonzero(self.bits) != 1:
            return None
        byte = int(self.bits[place := int(self.bits.argmax())])
        return (*self.path, 8 * place + byte.bit_length() - 1) if byte.bit_count() == 1 else None


class Guide:
    def __init__(
        self, grammar: Grammar, end_tokens: frozenset[int], is_end_caught: bool = False
    ) -> None:
        """A reply that ended before the grammar starts would have no answer. So an end token is
        forbidden there, unless `is_end_caught` says that it will be replaced."""
        self._matcher = grammar.matcher.deep_copy()
        self._gate, self._end_tokens = grammar.gate, end_tokens
        free = np.ones(grammar.vocab_size, bool)
        free[[token for token in end_tokens if token < len(free)]] = is_end_caught
        self._before_start = np.packbits(free, bitorder="little")
        self._last: _Path = ()  # the last token that was emitted, if any was
        self._tried: _Path = ()  # the drafts that the matcher has read

    @property
    def has_started(self) -> bool:
        return self._gate is None

    def revise(self, block: Block, most: int, deepest: int) -> Block:
        """The block without the drafts that the grammar forbids, and with those that it forces, up
        to `most` in all. It waits for drafts that are still on the device."""
        drafts = np.array(block.drafts).tolist()
        rows: dict[_Path, _Row] = {(): self._row(())}

        def add(path: _Path | None) -> None:
            """Adds a row, and then the tokens forced after it, which are as likely to be
            reached."""
            while path and path not in rows and len(rows) <= most and len(path) <= deepest:
                parent, token = rows.get(path[:-1]), path[-1]
                if parent is None or not parent.allows(token) or token in self._end_tokens:
                    return
                rows[path] = self._row(path)
                path = rows[path].forced

        add(rows[()].forced)
        most = min(most, len(rows) - 1 + len(drafts))  # the planner chose the rest of the size
        for indices in block.paths[1:]:
            add(tuple(drafts[index] for index in indices))
        allowed = np.stack([row.bits for row in rows.values()])
        return replace(
            Block.of_paths(block.anchor, list(rows)), allowed=allowed, verified=block.verified
        )

    def commit(self, tokens: list[int]) -> None:
        read = self._constrained(tuple(token for token in tokens if token not in self._end_tokens))
        self._move_to(read or ())
        self._tried, self._last = (), tuple(tokens[-1:])
        if read is not None:
            self._gate = None

    def _row(self, path: _Path) -> _Row:
        if (constrained := self._constrained(path)) is None:
            return _Row(path, self._before_start)
        self._move_to(constrained)
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        if self._matcher.is_error():
            fault = brief(self._matcher.get_error())
            raise DFlashError(f"The schema could not be followed: {fault}. Simplify it.")
        return _Row(path, bits[: len(self._before_start)])

    def _constrained(self, path: _Path) -> _Path | None:
        """The part of `path` that the grammar covers; None if it has not started by the end."""
        if self._gate is None:
            return path
        for place, token in enumerate(path):
            before = (self._last + path[:place])[-1:]
            if token == self._gate.token and not any(map(self._gate.is_quoted_after, before)):
                return path[place + 1 :]
        return None

    def _move_to(self, path: _Path) -> None:
        """Takes the matcher to the end of these drafts. A copy would cost more in a long reply."""
        shared = common_length(self._tried, path)
        if shared < len(self._tried):
            self._matcher.rollback(len(self._tried) - shared)
            # llguidance remembers its last mask through a rollback, and would give it again for a
            # place on another branch that looks the same. The mask at the fork holds for all.
            self._matcher.compute_bitmask()
        if shared < len(path):
            self._matcher.consume_tokens(list(path[shared:]))
        self._tried = path


def masked(logits: mx.array, parts: list[tuple[np.ndarray | None, int]]) -> mx.array:
    """Leaves the allowed tokens. Each part is a block's `allowed`, if any, and its size."""
    if all(bits is None for bits, _ in parts):
        return logits
    rows, vocab = logits.shape
    table, start = np.full((rows, (vocab + 7) // 8), 0xFF, np.uint8), 0
    for bits, count in parts:
        if bits is not None:
            table[start : start + count] = bits[:, : table.shape[1]]
        start += count
    each = mx.array(table)[..., None] & mx.array([1 << bit for bit in range(8)], mx.uint8)
    return mx.where(each.reshape(rows, -1)[:, :vocab], logits, -mx.inf)
