"""The memory that a target's caches and passes take, from a graph that is never run.

For a rank's share of a model, it is that rank's memory.
"""

import sys
from bisect import bisect
from functools import partial
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.cache import CacheList, KVCache, RotatingKVCache, make_prompt_cache

from ..system.memory import array_bytes
from .caches import SPARE_ROWS
from .mamba import ScanSize, is_mamba
from .options import CacheOptions
from .parts import find_parts, view_of
from .reading import (
    LEAST_SCORE_ROWS,
    ROW_TILE,
    Chunk,
    bytes_per_score,
    calls_attention,
    packing_of,
    unpackable,
)
from .share import alone
from .stage import own_items, whole_of
from .stand_ins import standing_in

_AT_ONCE = 2  # layers, or calls of attention: one that runs, and one that is queued
# All of a layer's arrays, over its modules' outputs. The rest are sums, activations and copies.
_ARRAYS_PER_OUTPUT = 1.5
# In hidden sizes: five features before and after they are joined, and the drafter's use of them.
_FEATURE_WIDTHS = 12
_PAUSED_WIDTHS = 7  # between two layers: those features, and the last layer's input and output
# What the scores of one call of attention may take, where memory is short and where it is ample.
LEAST_SCORE_BYTES, MOST_SCORE_BYTES = 2**26, 2**31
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

    def kv_bytes(self, tokens: int) -> int:
        return (tokens + SPARE_ROWS) * self.per_token

    def state_bytes(self, tokens: int) -> int:
        """Of the part that a saved point copies, after that many tokens."""
        rows = tokens + RotatingKVCache.step
        return self.fixed + sum(each.row_bytes * min(rows, each.rows) for each in self.windows)


class PassSize(NamedTuple):
    """What a pass holds beside the weights and the caches."""

    per_score: int  # for one row and one key, in one layer
    per_key: int  # one layer's KV, which is held twice while its buffer grows
    per_row: int
    window: int | None  # the most earlier keys that any layer sees; None for all
    limits_scores: bool = False  # whether this model's attention keeps to a chunk's `score_bytes`
    unpacked: int = 0  # the weights that are unpacked at one time, if any are
    paused_per_row: int = 1  # the part of `per_row` that a chunk holds between two layers
    scan: ScanSize = ScanSize()  # of a Mamba2 layer
    per_quantized_key: int = 0  # what `per_key` falls to once the KV has `plain_keys`
    plain_keys: int = sys.maxsize

    def bytes_for(self, rows: int, tokens: int) -> int:
        """The least for a chunk of `rows` that ends at `tokens`, or for a cycle of fewer rows."""
        keys = self._keys(rows, tokens)
        layer = max(self.per_key * min(keys, self.plain_keys + rows), self.per_quantized_key * keys)
        return self.chunk_bytes(frugal_chunk(rows), tokens) + _AT_ONCE * layer

    def chunk_bytes(self, chunk: Chunk, tokens: int) -> int:
        """Of a chunk that ends at `tokens`. The scores count even where MLX fuses attention."""
        rows = min(chunk.rows, tokens)
        for_a_row = self.per_score * self._keys(rows, tokens)
        scores = rows * for_a_row
        if self.limits_scores:
            scores = min(scores, max(chunk.score_bytes, LEAST_SCORE_ROWS * for_a_row))
        unpacked = self.unpacked if chunk.may_unpack else 0
        return self._rows_bytes(rows) + _AT_ONCE * scores + unpacked

    def chunk_within(self, budget: int, done: int, most: int, end: int) -> Chunk:
        """The best chunk of up to `most` rows after `done` tokens of at most `end`. The memory goes
        first to its rows, then to its scores, and then to unpacked weights."""

        def needed(chunk: Chunk) -> int:
            return self.chunk_bytes(chunk, min(done + chunk.rows, end))

        most = min(most, end)
        fit = bisect(range(1, most + 1), budget, key=lambda rows: needed(frugal_chunk(rows)))
        rows = most if fit == most else max(fit - fit % ROW_TILE, 1)
        scores = (budget - self._rows_bytes(rows)) // _AT_ONCE
        chunk = Chunk(rows, min(max(scores, LEAST_SCORE_BYTES), MOST_SCORE_BYTES))
        return chunk._replace(may_unpack=needed(chunk) <= budget)

    def _rows_bytes(self, rows: int) -> int:
        return rows * self.per_row + _AT_ONCE * self.scan.bytes_for(rows)

    def _keys(self, rows: int, tokens: int) -> int:
        return tokens if self.window is None else min(tokens, self.window + rows)


def frugal_chunk(rows: int) -> Chunk:
    return Chunk(rows, LEAST_SCORE_BYTES, may_unpack=False)


def pass_size(model: nn.Module, options: CacheOptions) -> PassSize:
    model = alone(model)
    parts, entries = find_parts(model), _shaped_entries(model, options)
    size = cache_size(model, options)
    with_keys = [
        (entry, is_listed)
        for entry, is_listed in _members(entries)
        if isinstance(entry, KVCache | RotatingKVCache) and entry.keys is not None
    ]
    at_last = [_row_bytes(entry, None if is_listed else options) for entry, is_listed in with_keys]
    heads = _query_heads(model) or parts.hidden_size // _NARROW_HEAD
    # A sliding layer holds a whole chunk beyond its window, until the chunk ends.
    overhang = sum(window.row_bytes for window in size.windows)
    is_bounded = size.windows and not size.per_token
    width = parts.hidden_size * parts.dtype.size
    layers = int(_AT_ONCE * _ARRAYS_PER_OUTPUT * _output_bytes(model))
    return PassSize(
        per_score=bytes_per_score(heads, parts.dtype),
        per_key=max((_row_bytes(entry) for entry, _ in with_keys), default=0),
        per_row=layers + _FEATURE_WIDTHS * width + overhang,
        window=max(window.rows for window in size.windows) if is_bounded else None,
        limits_scores=any(map(calls_attention, model.modules())),
        unpacked=_AT_ONCE * _unpacked_bytes(model),
        paused_per_row=_PAUSED_WIDTHS * width + overhang,
        scan=max(map(ScanSize.of, filter(is_mamba, model.modules())), default=ScanSize()),
        per_quantized_key=max(at_last, default=0),
        plain_keys=options.quantized_kv_start,
    )


def cache_size(model: nn.Module, options: CacheOptions) -> CacheSize:
    per_token, fixed, windows = 0, 0, []
    for entry, is_listed in _members(_shaped_entries(alone(model), options)):
        if isinstance(entry, KVCache) and entry.keys is not None and is_listed:
            # Each saved point copies all of a `CacheList`, so its KV is an endless window here.
            windows.append(Window(_row_bytes(entry), sys.maxsize))
        elif isinstance(entry, KVCache) and entry.keys is not None:
            per_token += _row_bytes(entry, options)
        elif isinstance(entry, RotatingKVCache) and entry.keys is not None:
            windows.append(Window(_row_bytes(entry), entry.max_size))
        else:
            fixed += array_bytes(entry.state)
    return CacheSize(per_token, fixed, tuple(windows))


def _row_bytes(entry: Any, options: CacheOptions | None = None) -> int:
    """Of one layer's KV; with `options`, once it is quantized, if they ask for that."""
    rows = entry.keys.shape[2]
    if options and options.kv_bits and isinstance(entry, KVCache):
        entry = entry.to_quantized(options.kv_group_size, options.kv_bits)
    return entry.nbytes // rows


def _shaped_entries(model: nn.Module, options: CacheOptions) -> list[Any]:
    entries = own_items(model, make_prompt_cache(whole_of(model), options.max_kv_size))
    model(mx.array([[0]]), cache=entries)
    return entries


def _members(entries: list[Any]) -> list[tuple[Any, bool]]:
    """Every single cache, and whether it is inside a `CacheList`."""
    return [
        (each, each is not entry)
        for entry in entries
        for each in (entry.caches if isinstance(entry, CacheList) else [entry])
    ]


def _output_bytes(model: nn.Module) -> int:
    """What the innermost modules give for one row, in the layer where that is most."""
    layers = set(map(id, model.layers))
    inner = {id(each) for layer in model.layers for each in layer.modules()}
    totals = [0]  # by the order of the calls, as layers may share a module

    def counting(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        output = module(*args, **kwargs)
        totals[-1] += array_bytes([output])
        return output

    def starting(layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
        totals.append(0)
        return layer(*args, **kwargs)

    def replace(original: Any, view: Any) -> Any:
        if id(original) in layers:
            return standing_in(view, partial(starting, view))
        is_innermost = id(original) in inner and len(original.modules()) == 1
        return standing_in(view, partial(counting, view)) if is_innermost else view

    view_of(model, replace)(mx.array([[0]]), cache=make_prompt_cache(model))
    return max(totals)


def _unpacked_bytes(model: nn.Module) -> int:
    """Of the layer that has the most to unpack."""
    ids = unpackable(model)

    def of_layer(layer: nn.Module) -> int:
        packings = [packing_of(module) for module in layer.modules() if id(module) in ids]
        return sum(each.outputs * each.inputs * each.dtype.size for each in packings)

    return max(map(of_layer, model.layers))


def _query_heads(model: nn.Module) -> int:
    """The most that any layer has, or 0 if the model does not say."""
    owners = [each for module in model.modules() for each in (module, vars(module).get("args"))]
    counts = (getattr(owner, name, None) for owner in owners for name in _HEAD_COUNTS)
    return max((count for count in counts if isinstance(count, int)), default=0)
