"""Rotating KV caches, on which mlx-lm's `trim` is wrong once they have wrapped."""

from typing import Any

import mlx.core as mx

from ..tree import Kept, Tree
from ..tree_attention import TreeKV
from .kind import CacheKind


class Rotating(CacheKind):
    drops_rows = True

    def for_chain(self, cache: Any, rows: int) -> Any:
        return _WithPinnedRows(cache) if cache.keep else cache

    def for_tree(self, cache: Any, tree: Tree) -> TreeKV:
        context = min(cache.offset, cache.max_size - 1)
        return TreeKV(cache, tree, context, cache.max_size - cache.keep, cache.keep)

    def keep(self, cache: Any, given: Any, kept: Kept) -> None:
        if not kept.dropped:
            return
        # A pass of several rows leaves the cache in time order, with those rows last.
        arrays = [x[:, :, : -kept.dropped - kept.moved] for x in (cache.keys, cache.values)]
        if kept.moved:
            moved = map(kept.moved_of, given.written)
            arrays = [mx.concatenate(list(pair), 2) for pair in zip(arrays, moved, strict=True)]
        cache.keys, cache.values = arrays
        cache.offset -= kept.dropped
        cache._idx = cache.keys.shape[2]


class _WithPinnedRows:
    """A rotating cache with a mask that keeps its pinned rows in view.

    `max_kv_size` pins the first rows. mlx-lm's mask for several rows slides past them, while a
    single step sees them; this mask shows each row what its own step would see.
    """

    def __init__(self, cache: Any) -> None:
        self._cache = cache

    def __getattr__(self, name: str) -> Any:
        return getattr(self._cache, name)

    def make_mask(self, rows: int, **options: Any) -> Any:
        cache = self._cache
        if rows == 1 or cache.offset + rows <= cache.max_size:
            return cache.make_mask(rows, **options)
        key = mx.arange(min(cache.offset, cache.max_size - 1) + rows)
        distance = key[-rows:, None] - key
        return (distance >= 0) & ((key < cache.keep) | (distance < cache.max_size - cache.keep))
