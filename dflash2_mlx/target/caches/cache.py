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
from .attention import Attention
from .kind import CacheKind
from .options import CacheOptions, check_cache
from .recurrent import GatedDelta, is_gated_delta
from .rotating import Rotating


class TargetCache:
    def __init__(
        self, model: nn.Module, options: CacheOptions, entries: list | None = None
    ) -> None:
        """Makes fresh caches, or takes a caller's `prompt_cache` and updates it in place."""
        check_cache(model, options, entries)
        self.entries = make_prompt_cache(model, options.max_kv_size) if entries is None else entries
        self.options = options
        self.is_callers = entries is not None
        self.shift = 0  # a row's position minus its index, after the prompt's images
        self.start = self.length  # the position of the first row that we read
        # Layers that share another's keys have no entry, and come last.
        layers = zip(self.entries, model.layers, strict=False)
        self._kinds = [_kind_of(entry, layer) for entry, layer in layers]
        self._kinds += [CacheKind()] * (len(self.entries) - len(self._kinds))
        self.drops_rows = all(kind.drops_rows for kind in self._kinds)
        if not self.drops_rows:  # then a block is read again, and every layer must read it at once
            self._kinds = [CacheKind() if type(k) is GatedDelta else k for k in self._kinds]

        pending = options.kv_bits and any(isinstance(entry, KVCache) for entry in self.entries)
        # How many rows from here on are read before the cache is quantized.
        self.unquantized_rows = options.quantized_kv_start - self.start if pending else 0

    @property
    def length(self) -> int:
        """The position of the next row; 0 if no layer counts positions."""
        return max((int(getattr(entry, "offset", 0)) for entry in self.entries), default=0)

    def for_chain(self, rows: int) -> list[Any]:
        return [kind.for_chain(entry, rows) for kind, entry in self._each()]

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

    def dump(self) -> list[Any]:
        return [kind.dump(entry) for kind, entry in self._each()]

    def load(self, dump: list[Any]) -> None:
        each = zip(self._each(), dump, strict=True)
        self.entries = [kind.load(entry, own) for (kind, entry), own in each]

    def keep(self, given: list[Any], kept: Kept) -> None:
        for (kind, entry), stand_in in zip(self._each(), given, strict=True):
            kind.keep(entry, stand_in, kept)

    def quantize_when_due(self) -> None:
        options = self.options
        maybe_quantize_kv_cache(
            self.entries, options.quantized_kv_start, options.kv_group_size, options.kv_bits
        )

    @property
    def arrays(self) -> list[Any]:
        return [entry.state for entry in self.entries]

    @property
    def recurrent_states(self) -> list[Any]:
        """The arrays that may be started ahead of a pass. A KV buffer may not: `async_eval` holds
        what it is given, and MLX copies a held buffer to write to it."""
        return [entry.state for kind, entry in self._each() if type(kind) is GatedDelta]

    def _each(self) -> list[tuple[CacheKind, Any]]:
        return list(zip(self._kinds, self.entries, strict=True))


def _kind_of(entry: Any, layer: nn.Module) -> CacheKind:
    # Exact types: a subclass may hold state that we do not know of.
    if type(entry) in (KVCache, QuantizedKVCache):
        return Attention()
    if type(entry) is RotatingKVCache:
        return Rotating()
    if type(entry) is ArraysCache and is_gated_delta(layer.get("linear_attn")):
        return GatedDelta()
    return CacheKind()
