"""Rotating KV caches, on which mlx-lm's `trim` is wrong once they have wrapped."""

from typing import Any

import mlx.core as mx

from .kind import CacheKind
from .view import Tape


class Rotating(CacheKind):
    drops_rows = True

    def for_block(self, cache: Any) -> Any:
        return _WithPinnedRows(cache) if cache.keep else cache

    def keep(self, cache: Any, saved: Any, tape: Tape, kept: int, dropped: int) -> None:
        # A pass of several rows leaves the cache in time order, with those rows last.
        cache.keys = cache.keys[:, :, :-dropped]
        cache.values = cache.values[:, :, :-dropped]
        cache.offset -= dropped
        cache._idx = cache.keys.shape[2]


class _WithPinnedRows:
    """`max_kv_size` pins the first rows. mlx-lm's mask for several rows slides past them, while
    a single step sees them; this mask shows each row what its own step would see."""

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
