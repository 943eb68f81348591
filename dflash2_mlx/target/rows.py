"""How the rows of one pass hang together: as a tree, as kept rows, and as several sequences."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from ..kernels.tree_delta import MAX_ROWS


def paths_of(parents: Sequence[int]) -> list[list[int]]:
    """For each row, the rows from the root down to it. The root's parent is -1."""
    paths = [[0]]
    for row, parent in enumerate(parents[1:], 1):
        paths.append([*paths[parent], row])
    return paths


class Tree:
    """The rows of a branching block.

    Lives for one pass. Each array is built when a layer first asks, and never again.
    """

    def __init__(self, parents: Sequence[int]) -> None:
        if len(parents) > MAX_ROWS:
            raise ValueError(f"a tree has at most {MAX_ROWS} rows, not {len(parents)}")
        if parents[0] != -1 or not all(0 <= p <= row for row, p in enumerate(parents[1:])):
            raise ValueError(f"parents must be -1 and then earlier rows, not {list(parents)}")
        self._paths = paths_of(parents)
        self.depths = [len(path) - 1 for path in self._paths]
        self.parents = mx.array(list(parents), mx.int32)
        self._built: dict[tuple, mx.array] = {}

    def is_path(self, rows: Sequence[int]) -> bool:
        return 0 <= rows[-1] < len(self._paths) and list(rows) == self._paths[rows[-1]]

    def positions(self, start: int) -> mx.array:
        """Each row's position, when the root is at `start`."""
        if (key := ("positions", start)) not in self._built:
            self._built[key] = mx.array([start + depth for depth in self.depths])
        return self._built[key]

    def mask(self, context: int, window: int | None, pinned: int) -> mx.array:
        """Which keys each row sees.

        `[rows, context + rows]`. A row sees the context and its own path: of those, the last
        `window` positions and the first `pinned`.
        """
        if (key := ("mask", context, window, pinned)) not in self._built:
            mask = mx.pad(self._on_path, [(0, 0), (context, 0)], constant_values=True)
            if window is not None and context + len(self._paths) > window + pinned:
                own = self.positions(context)
                keys = mx.concatenate([mx.arange(context), own])
                near = keys > own[:, None] - window
                mask &= (near | (keys < pinned)) if pinned else near
            self._built[key] = mask
        return self._built[key]

    def taps(self, count: int) -> mx.array:
        """`[rows, count]`: a convolution's inputs, oldest first, as indices into the `count - 1`
        inputs before the root followed by the rows."""
        if (key := ("taps", count)) not in self._built:
            tails = [[*range(1 - count, 0), *path[-count:]][-count:] for path in self._paths]
            self._built[key] = mx.array((np.array(tails) + count - 1).astype(np.uint32))
        return self._built[key]

    @cached_property
    def _on_path(self) -> mx.array:
        table = np.zeros((len(self._paths),) * 2, bool)
        for row, path in enumerate(self._paths):
            table[row, path] = True
        return mx.array(table)


class Kept:
    """The rows that stay after a pass: one path from the root."""

    def __init__(self, rows: Sequence[int], verified: int) -> None:
        """`rows` are among `verified` rows."""
        self.count, self._rows = len(rows), list(rows)
        self.dropped = verified - len(rows)
        # Rows only increase, so those that are where they belong come first.
        self.in_place = sum(row == place for place, row in enumerate(rows))
        self.moved = self.count - self.in_place
        if self.moved:
            self._moved_rows = mx.array(self._rows[self.in_place :], mx.uint32)

    @cached_property
    def path(self) -> mx.array:
        return mx.array(self._rows, mx.int32)

    def moved_of(self, x: mx.array) -> mx.array:
        """The kept rows of `[1, heads, own rows, width]` that are out of place, if any are."""
        return mx.take(x, self._moved_rows, axis=2)


class Layout(NamedTuple):
    """How a pass's rows are shared among several sequences. They lie end to end."""

    rows: list[int]
    bounds: list[int]  # the first row of each sequence but the first
    branches: list[bool]
    positions: mx.array  # [all rows]: where each stands in its own sequence

    def split(self, x: mx.array) -> list[mx.array]:
        """Each sequence's share of `[..., rows, width]`."""
        return list(mx.split(x, self.bounds, axis=-2))


@dataclass(frozen=True)
class ForEach:
    """A mask, or keys or values, for each sequence. A model passes it on as if it were one."""

    layout: Layout
    items: list[Any]


@dataclass
class PackedCache:
    """What a layer gets as its cache in a pass of several sequences.

    It has no offset, so a model that needs one outside its mixers fails in the probe.
    """

    layout: Layout
    entries: list[Any]  # each sequence's own

    def make_mask(self, _: int, **options: Any) -> ForEach:
        each = zip(self.entries, self.layout.rows, strict=True)
        return ForEach(self.layout, [entry.make_mask(rows, **options) for entry, rows in each])
