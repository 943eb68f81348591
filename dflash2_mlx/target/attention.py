"""Attention over chains, trees and several sequences.

A layer runs its own code once, on all the rows of a pass. Three things are stood in for: its cache,
its RoPE, and its call of mlx-lm's attention, which becomes `AttentionLayers.attend`.
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from itertools import groupby
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.base import scaled_dot_product_attention
from mlx_lm.models.cache import KVCache, QuantizedKVCache, RotatingKVCache, make_prompt_cache
from mlx_lm.models.rope_utils import Llama3RoPE, ProportionalRoPE, YarnRoPE

from ..kernels.examples import AttentionShapes
from ..kernels.forest import chain_of, paths_of
from ..kernels.row_attention import Reach, row_by_row
from ..kernels.row_rope import RowRope
from ..kernels.sight import Quantization, Stored
from ..kernels.tree_attention import Way, joined_by_rows
from .rows import ForEach, PackedCache, PassPart
from .stand_ins import makes_call, rebound

_FUNCTION = "scaled_dot_product_attention"
# Exact types, whose angles depend on the position alone. Dynamic NTK and LongRoPE are defined by
# the length of the sequence, which a tree does not have.
_ROPES_BY_POSITION = (nn.RoPE, Llama3RoPE, ProportionalRoPE, YarnRoPE)


@dataclass(frozen=True)
class ExactMask:
    """A sequence's mask in an exact pass, in which the order of a row's keys matters too.

    Only `attend` can read it. So a model that does anything else with its mask raises an error,
    where it would be inexact in silence.
    """

    paths: list[list[int]]  # for each row, the rows from the root down to it
    reach: Reach


class SequenceKV:
    """One sequence's KV cache, with the positions and the mask of a block.

    Writes go to the cache itself.
    """

    def __init__(self, cache: Any, part: PassPart) -> None:
        self.cache, self.sight, self.place, self._tree = cache, part.sight, part.place, part.tree
        self._is_exact = part.exact
        self._context, self._window, self._pinned = cache.offset, 0, 0
        if type(cache) is RotatingKVCache:  # any other has no window of its own
            self._context = min(cache.offset, cache.max_size - 1)
            self._window, self._pinned = cache.max_size - cache.keep, cache.keep
        if part.tree:
            # One for each row. A model that uses it for more than RoPE fails in the probe, where a
            # single number would let it be wrong in silence.
            self.offset: Any = part.tree.positions(cache.offset + part.shift)
        elif part.shift:
            self.offset = cache.offset + part.shift
        # The new keys and values, its own or all of its forest's; and the cache's answer to them.
        self.written: tuple[mx.array, ...] = ()
        self._fetched: tuple[Any, Any] = None, None

    def __getattr__(self, name: str) -> Any:
        return getattr(self.cache, name)

    def make_mask(self, rows: int, **options: Any) -> Any:
        window = min(filter(None, (options.get("window_size"), self._window)), default=None)
        if self._is_exact:
            return ExactMask(self.sight.forest.paths[self.place], Reach(window, self._pinned))
        if self._tree:
            return self._tree.mask(self._context, window, self._pinned)
        if rows == 1 or not self._pinned or self.cache.offset + rows <= self.cache.max_size:
            return self.cache.make_mask(rows, **options)
        # mlx-lm's mask for several rows slides past the pinned ones, which a single step sees.
        key = mx.arange(self._context + rows)
        distance = key[-rows:, None] - key
        return (distance >= 0) & ((key < self._pinned) | (distance < self._window))

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> Any:
        update = self.cache.update_and_fetch
        if self._is_exact and type(self.cache) is RotatingKVCache:
            update = self.cache._update_concat  # which keeps the order of time, even for one row
        self.written, self._fetched = (keys, values), update(keys, values)
        return self._fetched

    def is_whole_and_gave(self, keys: Any, values: Any) -> bool:
        own_keys, own_values = self._fetched
        keeps_all = type(self.cache) in (KVCache, QuantizedKVCache)
        return keeps_all and keys is own_keys and values is own_values

    def hides_no_context(self, mask: Any, rows: int) -> bool:
        if self.cache.offset - rows != self.sight.contexts[self.place]:
            return False  # this layer counts rows in a way of its own
        if isinstance(mask, ExactMask):
            return mask.reach.window is None
        if self._tree:
            return mask is self._tree.mask(self._context, None, 0)
        return isinstance(mask, str) or (mask is None and rows == 1)


class PackedKV(PackedCache):
    """The KV caches of several sequences, for a layer that runs once on all their rows."""

    @property
    def offset(self) -> mx.array:
        return self.layout.positions

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> tuple[ForEach, ForEach]:
        layout = self.layout
        each = zip(self.entries, layout.split(keys), layout.split(values), strict=True)
        all_keys, all_values = zip(*(own.update_and_fetch(k, v) for own, k, v in each), strict=True)
        for entries, *written in layout.by_forest(self.entries, keys, values):
            for own in entries:
                if isinstance(own, SequenceKV):
                    own.written = tuple(written)  # so one gather finds the kept rows of them all
        return ForEach(layout, list(all_keys)), ForEach(layout, list(all_values))


def rotates_by_position(module: Any) -> bool:
    return type(module) in _ROPES_BY_POSITION


def has_other_rope(model: nn.Module) -> bool:
    ropes = [module["rope"] for module in model.modules() if "rope" in module]
    return not all(map(rotates_by_position, ropes))


def has_own_attention(model: nn.Module) -> bool:
    """Whether the model keeps keys, but none of its layers lets `attend` stand in."""
    keeps_keys = any(hasattr(entry, "keys") for entry in make_prompt_cache(model))
    kinds = set(map(type, model.modules()))
    return keeps_keys and not any(
        makes_call(kind, _FUNCTION, scaled_dot_product_attention) for kind in kinds
    )


class _Asked(NamedTuple):
    """What a layer gives mlx-lm's attention for one sequence."""

    keys: Any
    values: Any
    cache: Any
    mask: Any
    sinks: mx.array | None

    def stored(self, rows: int, dtype: mx.Dtype) -> Stored | None:
        """What our own ways need, if they cover this: a plain or quantized KV cache as it is, with
        keys like its values, and no sinks, window or other mask of the model's."""
        keys, values, cache, mask, sinks = self
        if not isinstance(cache, SequenceKV) or not cache.is_whole_and_gave(keys, values):
            return None
        quantization = _quantization_of(cache)
        k, v = (keys[1], values[1]) if quantization else (keys, values)  # scales have the type
        is_even = k.shape == v.shape and k.dtype == v.dtype == dtype
        if is_even and sinks is None and cache.hides_no_context(mask, rows):
            return Stored(keys, values, (cache.keys, cache.values), 0, quantization)
        return None


class AttentionLayers:
    """Makes the stand-ins for one model's attention layers, and attends for them."""

    def __init__(
        self,
        choose_way: Callable[[AttentionShapes, Quantization | None, bool], Way],
        exact: bool = False,
    ) -> None:
        """With `exact`, a row's bits depend on nothing else in its pass."""
        self._choose_way, self._is_exact = choose_way, exact
        self._subclasses: dict[type, type | None] = {}

    def for_one(self, module: Any) -> Any:
        """A copy of an attention layer that calls `attend`. Any other module is given back."""
        if not isinstance(module, nn.Module):
            return module
        if type(module) not in self._subclasses:
            self._subclasses[type(module)] = _calling(type(module), self.attend)
        if not (subclass := self._subclasses[type(module)]):
            return module
        replica = copy.copy(module)
        object.__setattr__(replica, "__class__", subclass)
        return replica

    def for_several(self, module: Any) -> Any:
        """The same, to be given a `PackedKV`. A layer with another RoPE is given back."""
        if (replica := self.for_one(module)) is module or has_other_rope(module):
            return module
        if "rope" in module:
            replica["rope"] = RowRope(module["rope"])
        return replica

    def attend(
        self,
        queries: mx.array,
        keys: Any,
        values: Any,
        cache: Any,
        scale: float,
        mask: Any,
        sinks: mx.array | None = None,
    ) -> mx.array:
        """One layer's attention, for every sequence of the pass: `[1, heads, all rows, width]`."""
        if not isinstance(keys, ForEach):
            asked, rows = [_Asked(keys, values, cache, mask, sinks)], [queries.shape[2]]
        else:
            count, rows = len(keys.items), keys.layout.rows
            # A layer that borrows another's keys has no cache.
            caches: list[Any] = cache.entries if cache else [None] * count
            masks = mask.items if mask else [None] * count
            asked = list(map(_Asked, keys.items, values.items, caches, masks, [sinks] * count))
        stored = [own.stored(size, queries.dtype) for own, size in zip(asked, rows, strict=True)]

        def company(index: int) -> object:
            """The same for neighbours that one call can serve."""
            own = stored[index]
            return (asked[index].cache.sight, own.quantization) if own else index

        runs = [list(run) for _, run in groupby(range(len(asked)), company)]
        bounds = [sum(rows[: run[0]]) for run in runs[1:]]
        shares, mixed = mx.split(queries, bounds, axis=2) if bounds else [queries], []
        for run, share in zip(runs, shares, strict=True):
            first = asked[run[0]]
            if covered := [own for index in run if (own := stored[index])]:
                mixed.append(self._our_way(share, covered, scale, first.cache))
            else:
                mixed.append(self._general_way(share, first, scale))
        return joined_by_rows(mixed)

    def _our_way(
        self, queries: mx.array, stored: list[Stored], scale: float, first: SequenceKV
    ) -> mx.array:
        _, heads, _, width = queries.shape
        shapes = AttentionShapes(heads, first.written[0].shape[1], width, queries.dtype)
        way = self._choose_way(shapes, stored[0].quantization, self._is_exact)
        return way(queries, stored, scale, first.sight.part(first.place, first.place + len(stored)))

    def _general_way(self, queries: mx.array, asked: _Asked, scale: float) -> mx.array:
        keys, values, cache, mask, sinks = asked
        if self._is_exact and (mask is None or isinstance(mask, str)):  # of an unknown cache
            mask = ExactMask(paths_of(chain_of(queries.shape[2])), Reach())
        if isinstance(mask, ExactMask):
            own = Stored(keys, values, quantization=_quantization_of(cache))
            return row_by_row(queries, own, scale, mask.paths, mask.reach, sinks)
        return scaled_dot_product_attention(queries, keys, values, cache, scale, mask, sinks)


def _quantization_of(cache: Any) -> Quantization | None:
    return Quantization(cache.group_size, cache.bits) if hasattr(cache, "bits") else None


def _calling(layer: type, attend: Callable[..., mx.array]) -> type | None:
    """A subclass with the layer's own code, in which mlx-lm's attention means `attend`.

    So mlx-lm's class and module stay as they are, and no family's layer is written out again.
    None if the layer makes no such call.
    """
    if not makes_call(layer, _FUNCTION, scaled_dot_product_attention):
        return None
    return type(layer.__name__, (layer,), {"__call__": rebound(layer, _FUNCTION, attend)})
