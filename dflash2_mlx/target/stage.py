"""Some consecutive layers of a model, with their caches alone: one rank's part of a pipeline.

The model's own code still makes the masks and calls every layer, by its usual number.
"""

from collections.abc import Sequence
from typing import Any, TypeVar

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.cache import make_prompt_cache

Item = TypeVar("Item")


class Stage(nn.Module):
    whole: nn.Module  # uncut. It is no part of this module, so the other weights are never read

    def __init__(self, whole: nn.Module, cut: nn.Module, entries: Sequence[int]) -> None:
        """In `cut`, other ranks' layers are `Absent`. `entries` are the places of this stage's
        caches among the whole model's."""
        super().__init__()
        self.cut, self.model_type = cut, getattr(whole, "model_type", type(whole).__module__)
        fresh = make_prompt_cache(whole)
        own = [fresh[place] for place in entries]
        vars(self).update(
            whole=whole, _places=entries, _substitutes=[_most_alike(each, own) for each in fresh]
        )

    @property
    def layers(self) -> list[Any]:
        return self.cut.layers

    def make_cache(self) -> list[Any]:
        return own_items(self, make_prompt_cache(self.whole))

    def __call__(self, tokens: mx.array, cache: list[Any]) -> mx.array:
        # A model asks its first cache of each kind for the mask, and that may be another rank's.
        spread = [None if index is None else cache[index] for index in self._substitutes]
        for place, entry in zip(self._places, cache, strict=True):
            spread[place] = entry
        return self.cut(tokens, cache=spread)


class Absent(nn.Module):
    """Another rank's layer. It has that layer's attributes, and passes its input on."""

    def __init__(self, layer: nn.Module, dtype: mx.Dtype, extras: int | None) -> None:
        """The layer returns rows of `dtype`; unless `extras` is None, in a tuple with that many
        other values."""
        super().__init__()
        vars(self).update(_layer=layer, _dtype=dtype, _extras=extras)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_layer"), name)

    def __call__(self, rows: mx.array, *_: Any, **__: Any) -> Any:
        rows = rows.astype(self._dtype)
        return rows if self._extras is None else (rows, *[None] * self._extras)


def whole_of(model: nn.Module) -> nn.Module:
    """The model whose kinds of cache decide what may be asked, alike on every rank."""
    return model.whole if isinstance(model, Stage) else model


def own_items(model: nn.Module, items: list[Item]) -> list[Item]:
    """Of one item for each of the whole model's caches, those that are this model's."""
    return [items[place] for place in model._places] if isinstance(model, Stage) else items


def _most_alike(entry: Any, own: list[Any]) -> int | None:
    """The index of an own cache that gives the same masks, or at least the same position."""

    def kind(each: Any) -> tuple[type, int | None]:
        return type(each), getattr(each, "max_size", None)

    alike = [index for index, each in enumerate(own) if kind(each) == kind(entry)]
    if hasattr(entry, "offset"):
        alike += [index for index, each in enumerate(own) if hasattr(each, "offset")]
    return next(iter(alike), None)
