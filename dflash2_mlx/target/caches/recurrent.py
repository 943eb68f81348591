"""Gated-delta layers, whose state cannot be cut back, and so waits to learn the kept rows."""

from typing import Any

from mlx_lm.models.qwen3_5 import GatedDeltaNet
from mlx_lm.models.qwen3_next import Qwen3NextGatedDeltaNet

from ..delta_mixer import DeltaBlock
from ..tree import Kept, Tree
from .kind import CacheKind


def is_gated_delta(module: Any) -> bool:
    return isinstance(module, GatedDeltaNet | Qwen3NextGatedDeltaNet)


class GatedDelta(CacheKind):
    drops_rows = True

    def save(self, cache: Any) -> list[Any]:
        return list(cache.cache)  # [conv, state]; the layer replaces them, never writes to them

    def restore(self, cache: Any, saved: list[Any]) -> None:
        cache.cache = list(saved)

    def for_chain(self, cache: Any, rows: int) -> Any:
        return cache if rows == 1 else DeltaBlock(None, *cache.cache)

    def for_tree(self, cache: Any, tree: Tree) -> DeltaBlock:
        return DeltaBlock(tree, *cache.cache)

    def keep(self, cache: Any, given: DeltaBlock, kept: Kept) -> None:
        cache.cache = given.after(kept)
