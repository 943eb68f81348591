"""Several sequences in one pass: their rows lie end to end, and part only inside each mixer.

A mixer is a layer's attention or recurrence, the one part in which rows meet. Everything else
treats each row alone, so it runs once, unchanged. No cache is padded, copied or shared.
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn

from .view import view_of

_OUTPUT_PROJECTIONS = ("o_proj", "out_proj")


class Layout(NamedTuple):
    """How a pass's rows are shared among its sequences."""

    rows: list[int]
    bounds: list[int]  # the first row of each sequence but the first
    branches: list[bool]

    def split(self, x: mx.array) -> list[mx.array]:
        """Each sequence's share of `[..., rows, width]`."""
        return list(mx.split(x, self.bounds, axis=-2))


class _Masks(NamedTuple):
    of_each: list[Any]


@dataclass
class PackedCache:
    """What a layer gets as its cache. It has no offset, so a model that needs one outside its
    mixers fails in the probe."""

    layout: Layout
    entries: list[Any]  # each sequence's own

    def make_mask(self, _: int, **options: Any) -> _Masks:
        each = zip(self.entries, self.layout.rows, strict=True)
        return _Masks([entry.make_mask(rows, **options) for entry, rows in each])


class PackedMixer:
    """Runs a mixer's projections once on all rows, and the rest of it for each sequence."""

    def __init__(self, mixer: Any, output_name: str, for_trees: Callable[[Any], Any]) -> None:
        self._mixer, self._output_name, self._for_trees = mixer, output_name, for_trees
        self._replica = copy.copy(mixer)
        for name, child in mixer.items():
            if _is_linear(child):
                self._replica[name] = partial(self._project, name)
        self._replica[output_name] = lambda mixed: mixed
        self._call: _MixerCall | None = None

    def __call__(self, x: mx.array, mask: _Masks, cache: PackedCache) -> mx.array:
        layout = cache.layout
        call = self._call = _MixerCall(x, layout, layout.split(x), {})
        each = zip(call.inputs, mask.of_each, cache.entries, layout.branches, strict=True)
        mixed = []
        try:
            for call.sequence, (rows, own_mask, entry, branches) in enumerate(each):
                replica = self._tree_replica if branches else self._replica
                mixed.append(replica(rows, own_mask, entry))
        finally:
            self._call = None
        return self._mixer[self._output_name](mx.concatenate(mixed, axis=1))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._mixer, name)

    @cached_property
    def _tree_replica(self) -> Any:
        return view_of(self._replica, lambda _, module: self._for_trees(module))

    def _project(self, name: str, rows: mx.array) -> mx.array:
        """One sequence's share of a projection that runs when the first sequence asks for it."""
        call = self._call
        assert call is not None
        if rows is not call.inputs[call.sequence]:  # an inner projection, as in latent attention
            return self._mixer[name](rows)
        if name not in call.projected:
            call.projected[name] = call.layout.split(self._mixer[name](call.packed))
        return call.projected[name][call.sequence]


@dataclass
class _MixerCall:
    packed: mx.array  # [1, all rows, hidden]
    layout: Layout
    inputs: list[mx.array]  # `packed`, by sequence
    projected: dict[str, list[mx.array]]
    sequence: int = 0  # whose turn it is


def packed(module: Any, for_trees: Callable[[Any], Any]) -> Any:
    """A stand-in if `module` is a mixer, and else the module itself."""
    if isinstance(module, nn.Module):
        for name in _OUTPUT_PROJECTIONS:
            if name in module:
                return PackedMixer(module, name, for_trees)
    return module


def _is_linear(child: Any) -> bool:
    """An adapter, or a recorder, counts as the layer that it wraps."""
    parts = child.modules() if hasattr(child, "modules") else ()
    return any(isinstance(part, nn.Linear | nn.QuantizedLinear | nn.QQLinear) for part in parts)
