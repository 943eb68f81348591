"""The memory that a target's caches and passes take, from a graph that is never run."""

from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.cache import KVCache, RotatingKVCache, make_prompt_cache

from ..system.memory import array_bytes
from .options import CacheOptions
from .parts import find_parts

# A row's arrays outside attention, in hidden sizes. This is an estimate: three arrays of an MLP at
# about 4 each, five features before and after they are joined, and 10 for the residual and mixer.
_WIDTHS_PER_ROW = 32
# What mlx-lm's configs and attention modules call the number of query heads.
_HEAD_COUNTS = ("num_attention_heads", "n_heads", "n_head")
_NARROW_HEAD = 64  # assumed of a model that has none of those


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


class PassSize(NamedTuple):
    """What a pass holds beside the weights and the caches. Layers run in turn, so one counts."""

    per_score: int  # for one row and one key: each query head's score, and the mask's byte
    per_key: int  # one layer's KV, which mlx-lm copies whenever its buffer grows
    per_row: int
    window: int | None  # the most earlier keys that any layer sees; None for all

    def bytes_for(self, rows: int, tokens: int) -> int:
        """Of a pass over the last `rows` of `tokens`.

        The scores always count, though MLX does not write them out where it fuses attention.
        """
        rows = min(rows, tokens)
        keys = tokens if self.window is None else min(tokens, self.window + rows)
        return rows * self.per_row + keys * (rows * self.per_score + self.per_key)


def pass_size(model: nn.Module, options: CacheOptions) -> PassSize:
    parts, entries = find_parts(model), _shaped_entries(model, options)
    size = cache_size(model, options)
    key_bytes = [
        entry.nbytes // entry.keys.shape[2]
        for entry in entries
        if isinstance(entry, KVCache | RotatingKVCache) and entry.keys is not None
    ]
    heads = _query_heads(model) or parts.hidden_size // _NARROW_HEAD
    # A sliding layer holds a whole chunk beyond its window, until the next pass.
    overhang = sum(window.row_bytes for window in size.windows)
    is_bounded = size.windows and not size.per_token
    return PassSize(
        per_score=heads * parts.dtype.size + 1,
        per_key=max(key_bytes, default=0),
        per_row=_WIDTHS_PER_ROW * parts.hidden_size * parts.dtype.size + overhang,
        window=max(window.rows for window in size.windows) if is_bounded else None,
    )


def cache_size(model: nn.Module, options: CacheOptions) -> CacheSize:
    per_token, fixed, windows = 0, 0, []
    for entry in _shaped_entries(model, options):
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


def _shaped_entries(model: nn.Module, options: CacheOptions) -> list[Any]:
    entries = make_prompt_cache(model, options.max_kv_size)
    model(mx.array([[0]]), cache=entries)
    return entries


def _query_heads(model: nn.Module) -> int:
    """The most that any layer has, or 0 if the model does not say."""
    owners = [each for module in model.modules() for each in (module, vars(module).get("args"))]
    counts = (getattr(owner, name, None) for owner in owners for name in _HEAD_COUNTS)
    return max((count for count in counts if isinstance(count, int)), default=0)
