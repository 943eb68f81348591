"""The memory that a target's caches take, from a graph that is never run."""

from typing import NamedTuple

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.cache import KVCache, RotatingKVCache, make_prompt_cache

from ...system.memory import array_bytes
from .options import CacheOptions


class Window(NamedTuple):
    """Layers that keep only their latest rows."""

    row_bytes: int
    rows: int


class CacheSize(NamedTuple):
    per_token: int  # of layers that keep every row
    fixed: int  # of recurrent layers
    windows: tuple[Window, ...] = ()

    def state_bytes(self, tokens: int) -> int:
        """Of the part that a saved point copies, after that many tokens."""
        return self.fixed + sum(each.row_bytes * min(tokens, each.rows) for each in self.windows)


def cache_size(model: nn.Module, options: CacheOptions) -> CacheSize:
    entries = make_prompt_cache(model, options.max_kv_size)
    model(mx.array([[0]]), cache=entries)
    per_token, fixed, windows = 0, 0, []
    for entry in entries:
        if isinstance(entry, KVCache) and entry.keys is not None:
            rows = entry.keys.shape[2]
            if options.kv_bits:
                entry = entry.to_quantized(options.kv_group_size, options.kv_bits)
            per_token += entry.nbytes // rows
        elif isinstance(entry, RotatingKVCache) and entry.keys is not None:
            windows.append(Window(entry.nbytes // entry.keys.shape[2], entry.max_size))
        else:
            fixed += array_bytes(entry.state)
    return CacheSize(per_token, fixed, tuple(windows))
