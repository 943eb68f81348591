"""Attention over a tree: what a layer gets in place of its cache and of its RoPE."""

from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.cache import KVCache
from mlx_lm.models.rope_utils import Llama3RoPE, ProportionalRoPE, YarnRoPE

from .tree import Tree

# Exact types, whose angles depend on the position alone. Dynamic NTK and LongRoPE are defined by
# the length of the sequence, which a tree does not have.
_ROPES_BY_POSITION = (nn.RoPE, Llama3RoPE, ProportionalRoPE, YarnRoPE)


class TreeKV:
    """A KV cache that shows the last `context` rows of its own, then the tree's."""

    def __init__(
        self, cache: Any, tree: Tree, context: int, window: int | None = None, pinned: int = 0
    ) -> None:
        self._cache, self._tree = cache, tree
        self._context, self._window, self._pinned = context, window, pinned
        # One for each row. A model that uses it for more than RoPE fails in the probe, where a
        # single number would let it be wrong in silence.
        self.offset = tree.positions(cache.offset)
        self.written: tuple[mx.array, ...] = ()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._cache, name)

    def make_mask(self, _: int, window_size: int | None = None, **__: Any) -> mx.array:
        window = min(filter(None, (window_size, self._window)), default=None)
        return self._tree.mask(self._context, window, self._pinned)

    def is_unwindowed(self, mask: Any) -> bool:
        """Whether the cache is a plain one, and `mask` is the tree's own over all of it."""
        return type(self._cache) is KVCache and mask is self._tree.mask(self._context, None, 0)

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> Any:
        self.written = keys, values
        return self._cache.update_and_fetch(keys, values)


class TreeRope:
    """RoPE with a position for each row.

    MLX takes an offset for each sequence of a batch, so each row becomes a sequence.
    """

    def __init__(self, rope: Any) -> None:
        self._rope = rope

    def __call__(self, x: mx.array, offset: mx.array) -> mx.array:
        return self._rope(x.swapaxes(0, 2), offset=offset).swapaxes(0, 2)


def rotates_by_position(module: Any) -> bool:
    return type(module) in _ROPES_BY_POSITION


def has_other_rope(model: nn.Module) -> bool:
    ropes = [module["rope"] for module in model.modules() if "rope" in module]
    return not all(map(rotates_by_position, ropes))
