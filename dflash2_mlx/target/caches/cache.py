"""The target's caches for one sequence: mlx-lm's own list, and the kind of each entry."""

import copy
from typing import Any

import mlx.nn as nn
from mlx_lm.generate import maybe_quantize_kv_cache
from mlx_lm.models.cache import (
    ArraysCache,
    KVCache,
    QuantizedKVCache,
    RotatingKVCache,
    make_prompt_cache,
)

from ..tree import Kept, Tree
from ..view import Tape
from .attention import Attention
from .kind import CacheKind
from .options import CacheOptions, check_cache
from .recurrent import GatedDelta, gated_delta_of
from .rotating import Rotating


class TargetCache:
    def __init__(
        self, model: nn.Module, options: CacheOptions, entries: list | None = None
    ) -> None:
        """`entries` is a caller's `prompt_cache`, which is updated in place."""
        check_cache(model, options, entries)
        self.entries = make_prompt_cache(model, options.max_kv_size) if entries is None else entries
        self._options = options
        self.is_callers = entries is not None
        self.start = max((int(getattr(entry, "offset", 0)) for entry in self.entries), default=0)
        # Layers that share another's keys have no entry, and come last.
        layers = zip(self.entries, model.layers, strict=False)
        self._kinds = [_kind_of(entry, layer, index) for index, (entry, layer) in enumerate(layers)]
        self._kinds += [CacheKind()] * (len(self.entries) - len(self._kinds))
        self.drops_rows = all(kind.drops_rows for kind in self._kinds)

        pending = options.kv_bits and any(isinstance(entry, KVCache) for entry in self.entries)
        # How many rows from here on are read before the cache is quantized.
        self.unquantized_rows = options.quantized_kv_start - self.start if pending else 0

    def for_block(self) -> list[Any]:
        return [kind.for_block(entry) for kind, entry in self._each()]

    def for_tree(self, tree: Tree) -> list[Any]:
        return [kind.for_tree(entry, tree) for kind, entry in self._each()]

    def save(self) -> list[Any]:
        return [kind.save(entry) for kind, entry in self._each()]

    def restore(self, saved: list[Any]) -> None:
        for (kind, entry), state in zip(self._each(), saved, strict=True):
            kind.restore(entry, state)

    def fork(self, saved: list[Any]) -> "TargetCache":
        other = copy.copy(self)
        each = zip(self._each(), saved, strict=True)
        other.entries = [kind.fork(entry, state) for (kind, entry), state in each]
        return other

    def keep(self, given: list[Any], saved: list[Any], tape: Tape, kept: Kept) -> None:
        for (kind, entry), stand_in, state in zip(self._each(), given, saved, strict=True):
            kind.keep(entry, stand_in, state, tape, kept)

    def quantize_when_due(self) -> None:
        options = self._options
        maybe_quantize_kv_cache(
            self.entries, options.quantized_kv_start, options.kv_group_size, options.kv_bits
        )

    @property
    def arrays(self) -> list[Any]:
        return [entry.state for entry in self.entries]

    def _each(self) -> list[tuple[CacheKind, Any]]:
        return list(zip(self._kinds, self.entries, strict=True))


def _kind_of(entry: Any, layer: nn.Module, index: int) -> CacheKind:
    # Exact types: a subclass may hold state that we do not know of.
    if type(entry) in (KVCache, QuantizedKVCache):
        return Attention()
    if type(entry) is RotatingKVCache:
        return Rotating()
    if type(entry) is ArraysCache and (mixer := gated_delta_of(layer)):
        return GatedDelta(mixer, index)
    return CacheKind()
