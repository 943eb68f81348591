"""Gated-delta layers, whose state cannot be cut back and is replayed over the kept rows."""

import copy
from typing import Any

import mlx.nn as nn
from mlx_lm.models.qwen3_5 import GatedDeltaNet
from mlx_lm.models.qwen3_next import Qwen3NextGatedDeltaNet

from ..tree import Kept, Tree
from ..tree_mixer import TreeState
from ..view import Tape
from .kind import CacheKind


def is_gated_delta(module: Any) -> bool:
    return isinstance(module, GatedDeltaNet | Qwen3NextGatedDeltaNet)


def gated_delta_of(layer: nn.Module) -> nn.Module | None:
    mixer = layer.get("linear_attn")
    return mixer if is_gated_delta(mixer) else None


def replayed_projections(model: nn.Module) -> dict[tuple[int, str], nn.Module]:
    """The modules whose calls `GatedDelta.keep` needs on the tape, by layer and name."""
    return {
        (index, name): mixer[name]
        for index, mixer in enumerate(map(gated_delta_of, model.layers))
        if mixer is not None
        for name in _input_projections(mixer)
    }


def _input_projections(mixer: nn.Module) -> list[str]:
    return [name for name in mixer if name.startswith("in_proj")]


class GatedDelta(CacheKind):
    drops_rows = True

    def __init__(self, mixer: nn.Module, layer: int) -> None:
        self._mixer, self._layer = mixer, layer

    def save(self, cache: Any) -> list[Any]:
        return list(cache.cache)  # [conv, state]; the layer replaces them, never writes to them

    def restore(self, cache: Any, saved: list[Any]) -> None:
        cache.cache = list(saved)

    def for_tree(self, cache: Any, tree: Tree) -> TreeState:
        return TreeState(tree, *cache.cache)

    def keep(self, cache: Any, given: Any, saved: list[Any], tape: Tape, kept: Kept) -> None:
        """Reads no weight matrix: the projections come from the tape, and nothing evaluates the
        replica's output, so `out_proj` never runs."""
        replica: Any = copy.copy(self._mixer)
        for name in _input_projections(self._mixer):
            call = tape[self._layer, name]
            rows = kept.of(call.output)
            replica[name] = lambda _, rows=rows: rows
        self.restore(cache, saved)
        replica(call.input[:, : kept.count], cache=cache)  # only the input's shape is used
