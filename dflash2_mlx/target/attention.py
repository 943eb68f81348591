"""Plain and quantized KV caches, which only grow: an offset is their whole history."""

from typing import Any

from .kind import CacheKind
from .view import Tape


class Attention(CacheKind):
    drops_rows = True

    def save(self, cache: Any) -> int:
        # Holding on to the arrays would turn every write in place into a copy.
        return cache.offset

    def restore(self, cache: Any, saved: int) -> None:
        cache.trim(cache.offset - saved)

    def keep(self, cache: Any, saved: int, tape: Tape, kept: int, dropped: int) -> None:
        cache.trim(dropped)
