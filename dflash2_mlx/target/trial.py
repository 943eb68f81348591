"""Our passes against mlx-lm's plain steps, compared at each product of a hollow model."""

from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx_lm.models.cache import make_prompt_cache

from .block import CacheId, Rows
from .hollow import OUTPUT_OF, Hollow, Seen
from .options import CacheOptions

if TYPE_CHECKING:
    from .probe import Verdicts
    from .target import Target

# A letter stands for a token. The prompt is longer than any pass, so that a product over the
# context is not taken for one over a block.
_PROMPT, _PATH, _DECOYS = "uvwxyz", "abcd", "PQRS"
_LETTERS = _PROMPT + _PATH + _DECOYS
_LOGITS = OUTPUT_OF + "the model"

# Errors are relative to the size of a row. Two passes of one shape round alike.
_BETWEEN_LIKE_PASSES = 1e-3
# From plain steps, a row may be off by some units in the last place, plus a multiple of what
# rounding does there to a control. In bfloat16 that makes about 4% after attention.
_LAST_PLACES, _TIMES_THE_CONTROL = 2, 3
_LAST_PLACES_OF_A_PRODUCT = 8  # Metal's kernels for one row and for several round differently
_LEAST_LAST_PLACE = 2**-10  # recent Apple GPUs round float32 products that much


class _Block(NamedTuple):
    cache: CacheId
    rows: str  # those on the path are kept, and the decoys dropped
    parents: list[int] | None = None


class Trial:
    """A path of tokens after a prompt, stepped by mlx-lm and verified among decoys by us."""

    def __init__(self, model: nn.Module, target_of: Callable[[nn.Module], "Target"]) -> None:
        self._hollow = Hollow(model, _LETTERS)
        self._target = target = target_of(self._hollow.model)
        self._start = target.new(CacheOptions())
        self._read(self._start, _PROMPT)
        self.drops_rows = target.drops_rows(self._start)

        last_place = max(float(mx.finfo(target.parts.dtype).eps), _LEAST_LAST_PLACE)
        self._plain, control = self._stepped(0), self._stepped(last_place / 2)
        self._bounds: dict[str, float] = {}  # by place
        for (place, letter), row in control.items():
            rounding = _TIMES_THE_CONTROL * _error(row, self._plain[place, letter])
            places = _LAST_PLACES_OF_A_PRODUCT if place.startswith(OUTPUT_OF) else _LAST_PLACES
            bound = places * last_place + rounding
            self._bounds[place] = max(bound, self._bounds.get(place, 0))

    def fault_in_chains(self) -> str | None:
        """What is wrong, if anything, with two chains that differ only in their dropped rows."""
        ours, other = self._then_a_step("abcP"), self._then_a_step("abcQ")
        if not _alike(ours, other):
            return "refused drafts leave a trace in its state"
        if place := self._first_unlike_plain(ours):
            return f"several rows at once give other values than one row at a time, at {place}"
        return None

    def trees_are_right(self) -> bool:
        ours, other = (self._then_a_step(rows, [-1, 0, 0, 1, 2]) for rows in ("aPbQc", "aRbSc"))
        return _alike(ours, other) and not self._first_unlike_plain(ours)

    def packing_is_right(self, tried: "Verdicts") -> bool:
        """Checks two sequences of unequal length, packed in either order, and a step after."""
        results = []
        for order in (1, -1):
            short, long = self._after_prompt(), self._after_prompt()
            self._read(long, "ab")
            first = _Block(short, "aPb", [-1, 0, 0]) if tried.takes_trees else _Block(short, "abP")
            passes = [first, _Block(long, "cQ")], [_Block(short, "c"), _Block(long, "d")]
            results.append([self._pass(blocks[::order], tried) for blocks in passes])
        return _alike(*results) and not self._first_unlike_plain(results[0])

    def _stepped(self, jitter: float) -> Seen:
        """mlx-lm's own steps. With `jitter` they are the control, which only rounds."""
        hollow, seen = self._hollow, Seen()
        cache, hollow.jitter = make_prompt_cache(hollow.model), jitter
        hollow.expect(_PROMPT)
        hollow.model(self._tokens(_PROMPT)[None], cache=cache)
        for letter in _PATH:
            hollow.expect(letter)
            hollow.note(_LOGITS, hollow.model(self._tokens(letter)[None], cache=cache))
            seen |= hollow.seen()
        hollow.jitter = 0
        return seen

    def _then_a_step(self, rows: str, parents: list[int] | None = None) -> list[Seen]:
        cache = self._after_prompt()
        return [self._pass([_Block(cache, rows, parents)]), self._pass([_Block(cache, "d")])]

    def _pass(self, blocks: Sequence[_Block], tried: "Verdicts | None" = None) -> Seen:
        """Verifies the blocks, keeps their rows on the path, and gives what was seen of those."""
        self._hollow.expect(*(block.rows for block in blocks))
        rows = [Rows(block.cache, self._tokens(block.rows), block.parents) for block in blocks]
        for verified in self._target.verify(rows, verdicts=tried):
            self._hollow.note(_LOGITS, verified.logits)
        seen = self._hollow.seen()
        kept = {b.cache: {i: row for i, row in enumerate(b.rows) if row in _PATH} for b in blocks}
        self._hollow.expect(*("".join(own.values()) for own in kept.values()))  # may be read again
        self._target.keep({cache: list(own) for cache, own in kept.items()})
        return {key: row for key, row in seen.items() if key[1] in _PATH}

    def _after_prompt(self) -> CacheId:
        return self._target.fork(self._start, self._target.save(self._start))

    def _read(self, cache: CacheId, letters: str) -> None:
        self._hollow.expect(letters)
        self._target.read(cache, self._tokens(letters))

    def _tokens(self, letters: str) -> mx.array:
        return ordinary_tokens(self._target.parts.vocab_size, map(_LETTERS.index, letters))

    def _first_unlike_plain(self, passes: list[Seen]) -> str | None:
        for seen in passes:
            for key, row in seen.items():
                if key in self._plain and not _error(row, self._plain[key]) <= self._bounds[key[0]]:
                    return key[0]
        return None


def ordinary_tokens(vocab: int, indices: Iterable[int]) -> mx.array:
    """One for each index, away from the special tokens at both ends of a vocabulary."""
    return mx.array([(vocab // 8 + index * (1 + vocab // 200)) % vocab for index in indices])


def _alike(passes: list[Seen], others: list[Seen]) -> bool:
    return all(
        _error(row, other[key]) <= _BETWEEN_LIKE_PASSES
        for seen, other in zip(passes, others, strict=True)
        for key, row in seen.items()
    )


def _error(got: np.ndarray, expected: np.ndarray) -> float:
    if (got == expected).all():  # as at most places
        return 0
    # Some models rule tokens out with -inf.
    got, expected = (np.where(np.isinf(x), 0, x) for x in (got, expected))
    return float(np.linalg.norm(got - expected) / (np.linalg.norm(expected) + 1e-12))
