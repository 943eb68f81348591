"""Attention over chains, trees and several sequences.

A layer runs its own code once, on all the rows of a pass. Three things are stood in for: its cache,
its RoPE, and its call of mlx-lm's attention, which becomes `AttentionLayers.attend`.
"""

import copy
from collections.abc import Callable
from types import FunctionType
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.base import scaled_dot_product_attention
from mlx_lm.models.cache import KVCache, RotatingKVCache
from mlx_lm.models.rope_utils import Llama3RoPE, ProportionalRoPE, YarnRoPE

from ..kernels.attention_routes import LEAST_CONTEXT, Routes
from ..kernels.examples import AttentionShapes
from .rows import ForEach, PackedCache, Tree

_FUNCTION = "scaled_dot_product_attention"
# Exact types, whose angles depend on the position alone. Dynamic NTK and LongRoPE are defined by
# the length of the sequence, which a tree does not have.
_ROPES_BY_POSITION = (nn.RoPE, Llama3RoPE, ProportionalRoPE, YarnRoPE)


class SequenceKV:
    """One sequence's KV cache, with the positions and the mask of a block.

    It is needed for a tree, for rows that images have shifted, and for a rotating cache that pins
    its first rows. Writes go to the cache itself.
    """

    def __init__(self, cache: Any, tree: Tree | None, shift: int) -> None:
        self.cache, self._tree = cache, tree
        self._context, self._window, self._pinned = cache.offset, 0, 0
        if type(cache) is RotatingKVCache:  # any other has no window of its own
            self._context = min(cache.offset, cache.max_size - 1)
            self._window, self._pinned = cache.max_size - cache.keep, cache.keep
        # A tree has one for each row. A model that uses it for more than RoPE fails in the probe,
        # where a single number would let it be wrong in silence.
        self.offset = tree.positions(cache.offset + shift) if tree else cache.offset + shift
        self.written: tuple[mx.array, ...] = ()  # a tree's keys and values

    def __getattr__(self, name: str) -> Any:
        return getattr(self.cache, name)

    def make_mask(self, rows: int, **options: Any) -> Any:
        if self._tree:
            window = min(filter(None, (options.get("window_size"), self._window)), default=None)
            return self._tree.mask(self._context, window, self._pinned)
        if rows == 1 or not self._pinned or self.cache.offset + rows <= self.cache.max_size:
            return self.cache.make_mask(rows, **options)
        # mlx-lm's mask for several rows slides past the pinned ones, which a single step sees.
        key = mx.arange(self._context + rows)
        distance = key[-rows:, None] - key
        return (distance >= 0) & ((key < self._pinned) | (distance < self._window))

    def is_whole_tree(self, mask: Any) -> bool:
        """Whether `mask` is the tree's own, over all of the context."""
        return self._tree is not None and mask is self._tree.mask(self._context, None, 0)

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> Any:
        if self._tree:
            self.written = keys, values
        return self.cache.update_and_fetch(keys, values)


class PackedKV(PackedCache):
    """The KV caches of several sequences, for a layer that runs once on all their rows."""

    @property
    def offset(self) -> mx.array:
        return self.layout.positions

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> tuple[ForEach, ForEach]:
        layout = self.layout
        each = zip(self.entries, layout.split(keys), layout.split(values), strict=True)
        all_keys, all_values = zip(*(own.update_and_fetch(k, v) for own, k, v in each), strict=True)
        return ForEach(layout, list(all_keys)), ForEach(layout, list(all_values))


class RowRope:
    """RoPE with a position for each row.

    MLX takes an offset for each sequence of a batch, so each row becomes a sequence.
    """

    def __init__(self, rope: Any) -> None:
        self._rope = rope

    def __call__(self, x: mx.array, offset: mx.array) -> mx.array:
        return self._rope(x.swapaxes(0, 2), offset=offset).swapaxes(0, 2)


def rotates_by_position(module: Any) -> bool:
    return type(module) in _ROPES_BY_POSITION


def has_other_rope(model: nn.Module) -> bool:
    ropes = [module["rope"] for module in model.modules() if "rope" in module]
    return not all(map(rotates_by_position, ropes))


class AttentionLayers:
    """Makes the stand-ins for one model's attention layers, and attends for them."""

    def __init__(self, routes: Callable[[AttentionShapes], Routes]) -> None:
        """`routes` gives the fastest way for each size of block."""
        self._routes = routes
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
            return self._attend_one(queries, keys, values, cache, mask, scale, sinks)
        count = len(keys.items)
        caches = cache.entries if cache else [None] * count  # none if it borrows another's keys
        masks = mask.items if mask else [None] * count
        each = zip(keys.layout.split(queries), keys.items, values.items, caches, masks, strict=True)
        # Joined with the rows first, as models swap them there next, and then need no copy.
        mixed = [self._attend_one(*own, scale, sinks).swapaxes(1, 2) for own in each]
        return mx.concatenate(mixed, axis=1).swapaxes(1, 2)

    def _attend_one(
        self,
        queries: mx.array,
        keys: Any,
        values: Any,
        cache: Any,
        mask: Any,
        scale: float,
        sinks: mx.array | None,
    ) -> mx.array:
        is_covered = sinks is None and _sees_all_the_context(cache, mask)
        if is_covered and (way := self._way(queries, keys, values, isinstance(mask, mx.array))):
            return way(queries, keys, values, scale, mask)
        return scaled_dot_product_attention(queries, keys, values, cache, scale, mask, sinks)

    def _way(
        self, queries: mx.array, keys: mx.array, values: mx.array, branches: bool
    ) -> Callable[..., mx.array] | None:
        _, heads, rows, width = queries.shape
        if keys.shape != values.shape or not queries.dtype == keys.dtype == values.dtype:
            return None
        # Chosen before the context is looked at, so that the probe's short passes do it at load.
        routes = self._routes(AttentionShapes(heads, keys.shape[1], width, queries.dtype))
        return routes.way(rows, branches) if keys.shape[2] - rows >= LEAST_CONTEXT else None


def _sees_all_the_context(cache: Any, mask: Any) -> bool:
    """Whether this is a block over a plain KV cache, with no window and no mask of the model's."""
    if not isinstance(cache, SequenceKV):
        return type(cache) is KVCache and isinstance(mask, str)
    return type(cache.cache) is KVCache and (isinstance(mask, str) or cache.is_whole_tree(mask))


def _calling(layer: type, attend: Callable[..., mx.array]) -> type | None:
    """A subclass with the layer's own code, in which mlx-lm's attention means `attend`.

    So mlx-lm's class and module stay as they are, and no family's layer is written out again.
    None if the layer makes no such call.
    """
    call = vars(layer).get("__call__")
    if not isinstance(call, FunctionType) or _FUNCTION not in call.__code__.co_names:
        return None
    if call.__globals__.get(_FUNCTION) is not scaled_dot_product_attention:
        return None
    names = call.__globals__ | {_FUNCTION: attend}
    own = FunctionType(call.__code__, names, call.__name__, call.__defaults__, call.__closure__)
    own.__kwdefaults__ = call.__kwdefaults__
    return type(layer.__name__, (layer,), {"__call__": own})
