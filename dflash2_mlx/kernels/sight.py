"""Which keys the rows of a pass see, and where each sequence keeps them."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from .forest import Forest, built_once, on_path


class Quantization(NamedTuple):
    """Of mlx-lm's quantized cache. An entry is its bits times its group's scale, plus a bias."""

    group_size: int
    bits: int


class Stored(NamedTuple):
    """One sequence's keys and values in one layer: its context's, and then its block's."""

    keys: Any  # [1, KV heads, context + rows, width]; if quantized, words, scales and biases
    values: Any
    buffers: Sequence[Any] = ()  # of which those two are slices, for a kernel to read in place
    first: int = 0  # the buffers' row at which the slices begin
    quantization: Quantization | None = None

    @property
    def length(self) -> int:
        return (self.keys[0] if self.quantization else self.keys).shape[2]


class Sight:
    """Each row sees its own sequence's context, and the path from the root down to itself.

    Lives for one pass, whose layers share what it builds.
    """

    def __init__(
        self,
        forest: Forest,
        contexts: Sequence[int],
        window: int | None = None,
        sees_whole_block: bool = False,
    ) -> None:
        """Of the context, a row sees only what is less than `window` positions behind it. With
        `sees_whole_block`, it also sees the rows after it. Those two are for chains."""
        self.forest, self.contexts = forest, contexts
        self.window, self.sees_whole_block = window, sees_whole_block

    @property
    def each(self) -> list["Sight"]:
        """Each sequence's own."""
        return [self.part(place, place + 1) for place in range(len(self.contexts))]

    def part(self, start: int, stop: int) -> "Sight":
        """That of the sequences at these places."""
        return self if stop - start == len(self.contexts) else self._part(start, stop)

    @built_once
    def _part(self, start: int, stop: int) -> "Sight":
        forest = Forest(self.forest.parents[start:stop])
        return Sight(forest, self.contexts[start:stop], self.window, self.sees_whole_block)

    @built_once
    def mask(self, place: int) -> mx.array | str | None:
        """One sequence's, as MLX's attention takes it. An array is `[rows, context + rows]`."""
        context, rows = self.contexts[place], self.forest.rows[place]
        if self.window is not None and context + rows > self.window:
            return _windowed(context, rows, self.window, self.sees_whole_block)
        if rows == 1 or self.sees_whole_block:
            return None
        return self._on_path(place) if self.forest.branches[place] else "causal"

    @built_once
    def bias(self, place: int, group: int, dtype: mx.Dtype) -> mx.array | None:
        """What the mask adds to the scores of `group` heads a row: `[rows * group, keys]`."""
        if (mask := self.mask(place)) is None:
            return None
        seen = self._on_path(place) if isinstance(mask, str) else mask
        return mx.where(mx.repeat(seen, group, axis=0), mx.array(0, dtype), -mx.inf)

    def forget(self) -> None:
        """Lets go of what it has built, which grows with the context, once the pass has that."""
        vars(self).pop("_built", None)

    def _on_path(self, place: int) -> mx.array:
        return on_path(self.forest.paths[place], self.contexts[place])


@lru_cache(maxsize=64)
def _windowed(context: int, rows: int, window: int, sees_whole_block: bool) -> mx.array:
    """A chain's mask. Once the context fills the window, it is the same in each cycle."""
    key = np.arange(-context, rows)
    distance = np.arange(rows)[:, None] - key
    return mx.array(np.where(key < 0, distance < window, sees_whole_block | (distance >= 0)))
