"""One sequence's caches, which are mlx-lm's, and how each kind is saved, forked and cut back."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_map
from mlx_lm.generate import maybe_quantize_kv_cache
from mlx_lm.models.cache import (
    ArraysCache,
    KVCache,
    QuantizedKVCache,
    RotatingKVCache,
    make_prompt_cache,
)

from .attention import SequenceKV
from .delta import is_gated_delta
from .mamba import is_mamba
from .options import CacheOptions, check_cache
from .recurrent import RecurrentBlock, caches_after
from .rows import Kept, PassPart
from .stage import own_items, whole_of

# A KV buffer has at most this many rows to spare.
SPARE_ROWS = 2 * KVCache.step


@dataclass(frozen=True)
class Growing:
    """Marks an array of a dump that has a row for each token, which later tokens leave as it is.
    Conversations that begin alike can then share those rows on disk."""

    array: mx.array  # [1, heads, tokens, width]


class CacheFacts(NamedTuple):
    """What stays true of a sequence's caches for as long as they last."""

    options: CacheOptions
    is_callers: bool  # whether they are a caller's `prompt_cache`, which is updated in place
    start: int  # the position of the first row that we read
    unquantized_rows: int  # how many rows from there on are read before the KV is quantized


class CacheKind:
    """How to handle a kind of cache. This base class serves one that we do not know.

    Refused rows cost such a cache a snapshot and a second pass over the model.
    """

    drops_rows = False

    def save(self, cache: Any) -> Any:
        # Copies handles, not data; MLX copies an array only if it is then written to.
        return copy.deepcopy(vars(cache))

    def restore(self, cache: Any, saved: Any) -> None:
        vars(cache).update(copy.deepcopy(saved))

    def fork(self, cache: Any, saved: Any) -> Any:
        """A cache of its own, as `cache` was when it was saved."""
        other = copy.copy(cache)
        self.restore(other, saved)
        return other

    def dump(self, cache: Any) -> Any:
        """All that `cache` holds, as lists of arrays and of what JSON can hold."""
        return cache.state

    def load(self, cache: Any, dump: Any) -> Any:
        """A cache with what was dumped, in place of the empty `cache`."""
        cache.state = dump
        return cache

    def for_pass(self, cache: Any, part: PassPart) -> Any:
        """What a layer gets as its cache, in a pass that must equal single steps."""
        if part.tree:
            raise ValueError(f"a {type(cache).__name__} cannot verify a tree")
        is_shifted = part.shift and hasattr(cache, "offset")
        return SequenceKV(cache, part) if is_shifted else cache

    def keep(self, caches: Sequence[Any], given: Sequence[Any], kept: Kept) -> None:
        """Leaves some or all of several sequences' rows, from a pass in which the layer had
        `given` in place of their caches."""
        raise NotImplementedError("only for kinds that drop rows")

    def shed_rows(self, cache: Any) -> None:
        """Lets go of the rows that no later pass will see."""

    def reserve(self, cache: Any, length: int, shaped: Any) -> None:
        """Makes room for `length` rows. `shaped` is this layer's plain cache after any token."""


class FullKV(CacheKind):
    """Plain and quantized KV caches, which only grow: an offset is their whole history."""

    drops_rows = True

    def save(self, cache: Any) -> int:
        # Holding on to the arrays would turn every write in place into a copy.
        return cache.offset

    def restore(self, cache: Any, saved: int) -> None:
        cache.trim(cache.offset - saved)

    def fork(self, cache: Any, saved: int) -> Any:
        # These slices have no spare rows, so the next pass moves them to buffers of their own.
        other = copy.copy(cache)
        other.keys, other.values = tree_map(lambda x: x[:, :, :saved], (cache.keys, cache.values))
        other.offset = saved
        return other

    def dump(self, cache: Any) -> Any:
        keys, values, offset, *quantization = cache.state
        rows = tree_map(lambda x: Growing(x[:, :, :offset]), [keys, values])
        return [*rows, offset, *quantization]

    def load(self, cache: Any, dump: Any) -> Any:
        is_quantized = isinstance(dump[0], list)
        return super().load(QuantizedKVCache() if is_quantized else cache, dump)

    def for_pass(self, cache: Any, part: PassPart) -> Any:
        is_for_mlx_lm = (
            part.is_lone_step and type(cache) is KVCache and not (part.shift or part.exact)
        )
        return cache if is_for_mlx_lm else SequenceKV(cache, part)

    def keep(self, caches: Sequence[Any], given: Sequence[Any], kept: Kept) -> None:
        each = zip(caches, kept.taken_out, _moved_rows(given, kept), strict=True)
        for cache, taken_out, moved in each:
            cache.trim(taken_out)
            if moved:
                cache.update_and_fetch(*moved)

    def reserve(self, cache: Any, length: int, shaped: Any) -> None:
        # mlx-lm would copy the buffers for every chunk. Those that an abandoned reply has left too
        # long are cut down.
        source = shaped if cache.keys is None else cache
        if type(source) is not type(cache) or source.keys is None or length <= cache.offset:
            return
        held = (source.keys if type(source) is KVCache else source.keys[0]).shape[2]
        if source is cache and length <= held <= length + SPARE_ROWS:
            return
        rows = length + SPARE_ROWS - length % KVCache.step

        def moved(x: mx.array) -> mx.array:
            if not cache.offset:
                return mx.zeros((*x.shape[:2], rows, x.shape[3]), x.dtype)
            return mx.pad(
                x[:, :, : cache.offset], [(0, 0), (0, 0), (0, rows - cache.offset), (0, 0)]
            )

        cache.keys, cache.values = tree_map(moved, (source.keys, source.values))
        mx.eval(cache.state)  # now, so that only one layer is held twice


class RotatingKV(CacheKind):
    """Rotating KV caches, on which mlx-lm's `trim` is wrong once they have wrapped."""

    drops_rows = True

    def for_pass(self, cache: Any, part: PassPart) -> Any:
        differs = part.tree or part.shift or part.exact or cache.keep
        return SequenceKV(cache, part) if differs else cache

    def keep(self, caches: Sequence[Any], given: Sequence[Any], kept: Kept) -> None:
        each = zip(caches, kept.taken_out, _moved_rows(given, kept), strict=True)
        for cache, taken_out, moved in each:
            if taken_out:
                self._replace_last_rows(cache, taken_out, moved)

    def _replace_last_rows(self, cache: Any, count: int, by: list[mx.array]) -> None:
        # A pass of several rows leaves the cache in time order, with those rows last.
        arrays = [x[:, :, :-count] for x in (cache.keys, cache.values)]
        if by:
            arrays = [mx.concatenate(list(pair), 2) for pair in zip(arrays, by, strict=True)]
        cache.offset -= cache.keys.shape[2] - arrays[0].shape[2]
        cache.keys, cache.values = arrays
        cache._idx = cache.keys.shape[2]

    def shed_rows(self, cache: Any) -> None:
        # mlx-lm keeps a whole chunk beside the window until the next pass, and so would a snapshot.
        if cache.keys is not None and (extra := cache.keys.shape[2] - cache.max_size) > 0:
            cache.keys, cache.values = (cache._trim(extra, x) for x in (cache.keys, cache.values))
            cache._idx = cache.max_size


class Recurrent(CacheKind):
    """A gated-delta or Mamba2 layer's last inputs and its state."""

    drops_rows = True

    def save(self, cache: Any) -> list[Any]:
        return list(cache.cache)  # the layer replaces them, and never writes to them

    def restore(self, cache: Any, saved: list[Any]) -> None:
        cache.cache = list(saved)

    def for_pass(self, cache: Any, part: PassPart) -> Any:
        return cache if part.is_lone_step else RecurrentBlock(part.sight.forest, *cache.cache)

    def keep(self, caches: Sequence[Any], given: Sequence[Any], kept: Kept) -> None:
        for cache, after in zip(caches, caches_after(given, kept), strict=True):
            cache.cache = after


class Caches:
    """One sequence's caches: mlx-lm's own list, and the kind of each entry."""

    def __init__(self, model: nn.Module, options: CacheOptions, entries: list | None) -> None:
        """Makes fresh caches, or takes a caller's `prompt_cache` and updates it in place."""
        check_cache(model, options, entries)
        whole = whole_of(model)
        of_whole = make_prompt_cache(whole, options.max_kv_size) if entries is None else entries
        kinds = _kinds_of(of_whole, whole)
        self.entries, self._kinds = own_items(model, of_whole), own_items(model, kinds)
        self.drops_rows = all(kind.drops_rows for kind in kinds)
        if not self.drops_rows:  # then a block is read again, and every layer must read it at once
            self._kinds = [CacheKind() if type(kind) is Recurrent else kind for kind in self._kinds]

        self.kinds = tuple(map(type, self._kinds))
        start, unquantized_rows = self.length, 0
        if options.kv_bits and any(isinstance(entry, KVCache) for entry in of_whole):
            unquantized_rows = options.quantized_kv_start - start
        self.facts = CacheFacts(options, entries is not None, start, unquantized_rows)

    @property
    def length(self) -> int:
        """The position of the next row; 0 if no layer counts positions."""
        return max((int(getattr(entry, "offset", 0)) for entry in self.entries), default=0)

    @property
    def arrays(self) -> list[Any]:
        return [entry.state for entry in self.entries]

    @property
    def recurrent_states(self) -> list[Any]:
        return [entry.state for kind, entry in self._each() if type(kind) is Recurrent]

    def for_pass(self, part: PassPart) -> list[Any]:
        return [kind.for_pass(entry, part) for kind, entry in self._each()]

    @staticmethod
    def keep(together: Sequence["Caches"], given: Sequence[list[Any]], kept: Kept) -> None:
        """Leaves the kept rows in several sequences' caches, which have the same `kinds`."""
        entries = zip(*(caches.entries for caches in together), strict=True)
        by_layer = zip(together[0]._kinds, entries, zip(*given, strict=True), strict=True)
        for kind, own_entries, own_given in by_layer:
            kind.keep(own_entries, own_given, kept)

    def shed_rows(self) -> None:
        for kind, entry in self._each():
            kind.shed_rows(entry)

    def reserve(self, length: int, shaped: list[Any]) -> None:
        options = self.facts.options
        for (kind, entry), like in zip(self._each(), shaped, strict=True):
            is_to_be_quantized = options.kv_bits and type(entry) is KVCache
            rows = min(length, options.quantized_kv_start) if is_to_be_quantized else length
            kind.reserve(entry, rows, like)

    def save(self) -> list[Any]:
        return [kind.save(entry) for kind, entry in self._each()]

    def restore(self, saved: list[Any]) -> None:
        for (kind, entry), state in zip(self._each(), saved, strict=True):
            kind.restore(entry, state)

    def fork(self, saved: list[Any]) -> Self:
        other = copy.copy(self)
        each = zip(self._each(), saved, strict=True)
        other.entries = [kind.fork(entry, state) for (kind, entry), state in each]
        return other

    def dump(self) -> list[Any]:
        return [kind.dump(entry) for kind, entry in self._each()]

    def load(self, dump: list[Any]) -> None:
        each = zip(self._each(), dump, strict=True)
        self.entries = [kind.load(entry, own) for (kind, entry), own in each]

    def quantize_when_due(self) -> None:
        options = self.facts.options
        maybe_quantize_kv_cache(
            self.entries, options.quantized_kv_start, options.kv_group_size, options.kv_bits
        )

    def fill_with_noise(self, length: int) -> None:
        """Takes KV caches that hold a row or more to `length` rows, without the model."""
        for entry in self.entries:
            if isinstance(entry, ArraysCache) or entry.keys is None:
                continue
            # In two writes, as a sliding layer drops what has left its window only at the next one.
            for end in (length - 2, length):
                if (rows := end - entry.offset) > 0:
                    entry.update_and_fetch(_noise(entry.keys, rows), _noise(entry.values, rows))
            mx.eval(entry.state)  # a layer at a time, so that only one layer's noise is held

    def _each(self) -> list[tuple[CacheKind, Any]]:
        return list(zip(self._kinds, self.entries, strict=True))


def can_fill_with_noise(model: nn.Module) -> bool:
    known = (KVCache, RotatingKVCache, ArraysCache)
    return all(type(entry) in known for entry in make_prompt_cache(whole_of(model)))


def _moved_rows(given: Sequence[Any], kept: Kept) -> list[list[mx.array]]:
    """For each sequence, the keys and values of its kept rows that are out of place, if any are.

    They come from the pass's own rows: MLX would copy a whole buffer that is still being read.
    """
    written = [own.written for own, moved in zip(given, kept.moved, strict=True) if moved]
    found = zip(*(kept.moved_of(list(each)) for each in zip(*written, strict=True)), strict=True)
    return [list(next(found)) if moved else [] for moved in kept.moved]


def _kinds_of(entries: list[Any], model: nn.Module) -> list[CacheKind]:
    # Some layers have no entry, so an entry's index does not tell its layer. But if there are as
    # many lists of arrays as recurrent layers that we know, those lists are all theirs.
    mixers = [child for layer in model.layers for child in layer.values()]
    known = sum(is_gated_delta(each) or is_mamba(each) for each in mixers)
    knows_arrays = known == sum(type(entry) is ArraysCache for entry in entries)
    return [_kind_of(entry, knows_arrays) for entry in entries]


def _kind_of(entry: Any, knows_arrays: bool) -> CacheKind:
    # Exact types: a subclass may hold state that we do not know of.
    if type(entry) in (KVCache, QuantizedKVCache):
        return FullKV()
    if type(entry) is RotatingKVCache:
        return RotatingKV()
    if type(entry) is ArraysCache and knows_arrays:
        return Recurrent()
    return CacheKind()


def _noise(like: mx.array, rows: int) -> mx.array:
    """`[1, heads, rows, width]`, with the heads, width and type of `like`."""
    _, heads, _, width = like.shape
    return mx.random.uniform(-1, 1, (1, heads, rows, width), like.dtype, key=mx.random.key(0))
