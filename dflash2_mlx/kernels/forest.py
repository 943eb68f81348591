"""The rows that one launch of a kernel serves: a tree or a chain for each of up to 8 sequences."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property, wraps
from itertools import accumulate, chain
from typing import Any, TypeVar, cast

import mlx.core as mx
import numpy as np

from .launch import SLOTS

# A kernel keeps a bit for each of a row's ancestors. A chain needs none, and may be longer.
MAX_TREE_ROWS = 64

_Item = TypeVar("_Item")
_Method = TypeVar("_Method", bound=Callable[..., Any])


def built_once(method: _Method) -> _Method:
    """Keeps a function's results on its first argument, for all the layers of a pass to share."""

    @wraps(method)
    def remembering(owner: Any, *arguments: Any) -> Any:
        built = vars(owner).setdefault("_built", {})
        if (key := (method.__name__, *arguments)) not in built:
            built[key] = method(owner, *arguments)
        return built[key]

    return cast(_Method, remembering)


def in_forests(items: Sequence[_Item]) -> list[Sequence[_Item]]:
    """Divides something of each of a pass's sequences among the fewest forests."""
    return [items[first : first + SLOTS] for first in range(0, len(items), SLOTS)]


def chain_of(rows: int) -> list[int]:
    """The parents of rows that follow each other."""
    return list(range(-1, rows - 1))


def paths_of(parents: Sequence[int]) -> list[list[int]]:
    """For each row, the rows from the root down to it. The root's parent is -1."""
    paths = [[0]]
    for row, parent in enumerate(parents[1:], 1):
        paths.append([*paths[parent], row])
    return paths


def on_path(paths: Sequence[Sequence[int]], context: int) -> mx.array:
    """`[rows, context + rows]`: for each row, the whole context and the rows on its path."""
    table = np.zeros((len(paths),) * 2, bool)
    for row, path in enumerate(paths):
        table[row, path] = True
    return mx.pad(mx.array(table), [(0, 0), (context, 0)], constant_values=True)


class Forest:
    """Several sequences' rows, which lie end to end. A sequence's number here is its place."""

    def __init__(self, parents: Sequence[Sequence[int]]) -> None:
        """For each sequence and row, the earlier row of its own that it continues, or -1."""
        assert len(parents) <= SLOTS
        self.parents = list(map(list, parents))
        self.rows = list(map(len, parents))
        self.starts = [0, *accumulate(self.rows)]
        self.branches = [own != chain_of(len(own)) for own in self.parents]
        self.is_plain = max(self.rows) == 1  # whether every sequence takes a plain step

    @cached_property
    def table(self) -> mx.array:
        """For a kernel: the first row of each slot and the end of the last, then the parents."""
        return _table(self.starts, chain(*self.parents))

    @cached_property
    def paths(self) -> list[list[list[int]]]:
        """For each sequence and row, its own rows from the root down."""
        return list(map(paths_of, self.parents))

    @cached_property
    def roots(self) -> "Paths":
        return Paths(self, {place: [0] for place in range(len(self.rows))})

    @cached_property
    def levels(self) -> list[tuple[mx.array, mx.array]]:
        """For each depth: its rows, and where their parents are among those of the depth above."""
        levels = []
        above = [(place, -1) for place in range(len(self.rows))]
        while below := [
            (index, place, row)
            for index, (place, parent) in enumerate(above)
            for row, own_parent in enumerate(self.parents[place])
            if own_parent == parent
        ]:
            rows = [self.starts[place] + row for _, place, row in below]
            levels.append((_indices(rows), _indices([index for index, *_ in below])))
            above = [(place, row) for _, place, row in below]
        return levels

    @built_once
    def windows(self, taps: int) -> mx.array:
        """`[rows, taps]`: the inputs of each row's convolution, as in `inputs_along`."""
        each = ((place, path) for place, paths in enumerate(self.paths) for path in paths)
        return _indices([self.inputs_along(*own, taps - 1)[-taps:] for own in each])

    def inputs_along(self, place: int, path: Sequence[int], remembered: int) -> list[int]:
        """A convolution's inputs from before the root to the end of a path. They are indices into
        what each sequence has `remembered`, followed by all the rows."""
        first_row = len(self.rows) * remembered + self.starts[place]
        earlier = range(place * remembered, (place + 1) * remembered)
        return [*earlier, *(first_row + row for row in path)]


class Paths:
    """One path from the root for each of some of a forest's sequences."""

    def __init__(self, forest: Forest, by_place: Mapping[int, Sequence[int]]) -> None:
        self.forest, self.by_place = forest, by_place
        self.rows = [[forest.starts[place] + row for row in own] for place, own in by_place.items()]
        self.starts = [0, *accumulate(map(len, self.rows))]

    @built_once
    def table(self, remembered: int) -> mx.array:
        """For a kernel: where each slot's path starts and the last ends, the paths' rows, and
        `last_inputs`."""
        return _table(self.starts, chain(*self.rows, *self._last_inputs(remembered)))

    @built_once
    def last_inputs(self, remembered: int) -> mx.array:
        """`[paths, remembered]`: what a convolution remembers after each, as in `inputs_along`."""
        return _indices(self._last_inputs(remembered))

    @cached_property
    def padded(self) -> tuple[mx.array, mx.array, mx.array]:
        """The rows as `[paths, longest]`, which of them are real, and the real ones' indices."""
        longest = max(map(len, self.rows))
        rows = [own + own[-1:] * (longest - len(own)) for own in self.rows]
        is_real = [[step < len(own) for step in range(longest)] for own in self.rows]
        real = [index for index, each in enumerate(chain(*is_real)) if each]
        return _indices(rows), mx.array(is_real), _indices(real)

    def _last_inputs(self, remembered: int) -> list[list[int]]:
        each = self.by_place.items()
        return [self.forest.inputs_along(*own, remembered)[-remembered:] for own in each]


def _indices(values: list[Any]) -> mx.array:
    return mx.array(values, mx.uint32)


def _table(starts: list[int], rest: Iterable[int]) -> mx.array:
    # It never has under 8 elements, for which MLX would build the kernel a second time.
    unused = [starts[-1]] * (SLOTS + 1 - len(starts))
    return mx.array([*starts, *unused, *rest], mx.int32)
