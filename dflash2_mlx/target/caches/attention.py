"""Plain and quantized KV caches, which only grow: an offset is their whole history."""

import copy
from typing import Any

from mlx.utils import tree_map
from mlx_lm.models.cache import QuantizedKVCache

from ..tree import Kept, Tree
from ..tree_attention import TreeKV
from .kind import CacheKind, Growing


class Attention(CacheKind):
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

    def for_tree(self, cache: Any, tree: Tree) -> TreeKV:
        return TreeKV(cache, tree, cache.offset)

    def keep(self, cache: Any, given: Any, kept: Kept) -> None:
        cache.trim(kept.dropped + kept.moved)
        if kept.moved:
            # From the pass's own rows: MLX would copy a whole buffer that is still being read.
            cache.update_and_fetch(*map(kept.moved_of, given.written))
