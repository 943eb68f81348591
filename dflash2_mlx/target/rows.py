"""How the rows of one pass hang together: as a tree, as kept rows, and as several sequences."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple

import mlx.core as mx

from ..kernels.forest import MAX_TREE_ROWS, Paths, built_once, in_forests, on_path, paths_of
from ..kernels.launch import SLOTS
from ..kernels.sight import Sight


class Tree:
    """The rows of a branching block.

    Lives for one pass. Each array is built when a layer first asks, and never again.
    """

    def __init__(self, parents: Sequence[int]) -> None:
        if len(parents) > MAX_TREE_ROWS:
            raise ValueError(f"a tree has at most {MAX_TREE_ROWS} rows, not {len(parents)}")
        if parents[0] != -1 or not all(0 <= p <= row for row, p in enumerate(parents[1:])):
            raise ValueError(f"parents must be -1 and then earlier rows, not {list(parents)}")
        self._paths = paths_of(parents)
        self.depths = [len(path) - 1 for path in self._paths]

    @built_once
    def positions(self, start: int) -> mx.array:
        """Each row's position, when the root is at `start`."""
        return mx.array([start + depth for depth in self.depths])

    @built_once
    def mask(self, context: int, window: int | None, pinned: int) -> mx.array:
        """Which keys each row sees.

        `[rows, context + rows]`. A row sees the context and its own path: of those, the last
        `window` positions and the first `pinned`.
        """
        mask = on_path(self._paths, context)
        if window is not None and context + len(self._paths) > window + pinned:
            own = self.positions(context)
            keys = mx.concatenate([mx.arange(context), own])
            near = keys > own[:, None] - window
            mask &= (near | (keys < pinned)) if pinned else near
        return mask


class PassPart(NamedTuple):
    """One sequence's part in a pass, as far as its caches must know."""

    sight: Sight  # of its rows, and those of the sequences that share its launches
    place: int  # among those
    tree: Tree | None  # None for a chain
    shift: int  # a row's position minus its index, after the prompt's images
    is_lone_step: bool  # the pass has this one row alone, which mlx-lm's own layers then take
    exact: bool = False  # whether the pass gives each row the bits of an exact plain step

    def has_path(self, rows: Sequence[int]) -> bool:
        """Whether these rows lead from the root down to the last of them."""
        parents = self.sight.forest.parents[self.place]
        is_inside = all(0 <= row < len(parents) for row in rows)
        return bool(rows) and is_inside and [parents[row] for row in rows] == [-1, *rows[:-1]]


class Kept(Paths):
    """The rows that stay after a pass, for some sequences of a forest. Lists are in their order."""

    @cached_property
    def taken_out(self) -> list[int]:
        """How many of a KV cache's last rows are refused, or out of place."""
        each = zip(self.by_place.items(), self.moved, strict=True)
        return [self.forest.rows[place] - len(path) + len(moved) for (place, path), moved in each]

    @cached_property
    def moved(self) -> list[list[int]]:
        """The kept rows that are out of place. Rows only increase, so those come last."""
        paths = self.by_place.values()
        return [[row for index, row in enumerate(path) if row != index] for path in paths]

    def moved_of(self, written: list[mx.array]) -> list[mx.array]:
        """The moved rows of each sequence that has any. `written` is `[1, heads, rows, width]` for
        each of those, with its own rows or with all the forest's."""
        if written[0].shape[2] < self.forest.starts[-1]:
            each = zip(written, filter(None, self.moved), strict=True)
            return [mx.take(own, mx.array(rows), axis=2) for own, rows in each]
        rows, bounds = self._moved_in_forest
        return list(mx.split(mx.take(written[0], rows, axis=2), bounds, axis=2))

    @cached_property
    def _moved_in_forest(self) -> tuple[mx.array, list[int]]:
        each = zip(self.by_place, self.moved, strict=True)
        rows = [self.forest.starts[place] + row for place, own in each for row in own]
        counts = [len(own) for own in self.moved if own]
        return mx.array(rows, mx.uint32), list(accumulate(counts[:-1]))


class Layout(NamedTuple):
    """How a pass's rows are shared among several sequences. They lie end to end."""

    rows: list[int]
    bounds: list[int]  # the first row of each sequence but the first
    branches: list[bool]
    positions: mx.array  # [all rows]: where each stands in its own sequence

    def split(self, x: mx.array) -> list[mx.array]:
        """Each sequence's share of `[..., rows, width]`."""
        return list(mx.split(x, self.bounds, axis=-2))

    def by_forest(self, items: list[Any], *arrays: mx.array) -> Iterator[tuple[Any, ...]]:
        """For each forest: its sequences' `items`, and its share of each `[..., rows, width]`."""
        bounds = self.bounds[SLOTS - 1 :: SLOTS]
        shares = (mx.split(x, bounds, axis=-2) if bounds else [x] for x in arrays)
        return zip(in_forests(items), *shares, strict=True)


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
