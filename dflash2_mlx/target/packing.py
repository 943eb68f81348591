"""The general way to pass over several sequences at once, for a mixer that we do not know.

A mixer is a layer's attention or recurrence, the one part in which rows meet. Everything else
treats each row alone, so it runs once, unchanged. `attention`, `delta` and `mamba` serve the usual
mixers.
"""

import copy
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn

from ..kernels.row_rope import RowRope
from .attention import rotates_by_position
from .parts import Adapt, view_of
from .rows import ForEach, Layout, PackedCache

_OUTPUT_PROJECTIONS = ("o_proj", "out_proj")


class PackedMixer:
    """Runs a mixer's projections and RoPE once on all rows, and the rest for each sequence.

    That rest is mlx-lm's own code, run on a replica whose projections and RoPE only hand out the
    sequence's share. What a replica builds on the way to them is never evaluated.
    """

    def __init__(self, mixer: Any, output_name: str, for_chains: Adapt, for_trees: Adapt) -> None:
        self._mixer, self._output_name = mixer, output_name
        self._shares_rope = rotates_by_position(mixer.get("rope"))
        self._for_all = self._replica(self._project_all, self._rotate_all)
        for_one = self._replica(self._share_of_projection, self._share_of_rotation)
        self._for_one_chain = view_of(for_one, lambda _, module: for_chains(module))
        self._for_one_tree = view_of(for_one, lambda _, module: for_trees(module))
        self._call: _MixerCall

    def __call__(self, x: mx.array, mask: ForEach, cache: PackedCache) -> mx.array:
        layout, mixed = cache.layout, []
        call = self._call = _MixerCall(layout, x)
        try:
            if self._shares_rope:
                with suppress(_ReachedTheCache):
                    self._for_all(x, None, _Positions(layout.positions))
            each = zip(layout.split(x), mask.items, cache.entries, layout.branches, strict=True)
            for sequence, (rows, own_mask, entry, branches) in enumerate(each):
                call.sequence, call.own_input, call.rotations = sequence, rows, 0
                replica = self._for_one_tree if branches else self._for_one_chain
                mixed.append(replica(rows, own_mask, entry))
        finally:
            del self._call
        return self._mixer[self._output_name](mx.concatenate(mixed, axis=1))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._mixer, name)

    def _replica(self, project: Callable[..., mx.array], rotate: Callable[..., mx.array]) -> Any:
        replica = copy.copy(self._mixer)
        for name, child in self._mixer.items():
            if _is_linear(child):
                replica[name] = partial(project, name)
        replica[self._output_name] = lambda mixed: mixed
        if self._shares_rope:
            replica["rope"] = rotate
        return replica

    def _project_all(self, name: str, rows: mx.array) -> mx.array:
        projected, call = self._mixer[name](rows), self._call
        if rows is call.input:
            call.projected[name] = call.layout.split(projected)
        return projected

    def _rotate_all(self, x: mx.array, offset: mx.array) -> mx.array:
        rotated = RowRope(self._mixer.rope)(x, offset)
        self._call.rotated.append(self._call.layout.split(rotated))
        return rotated

    def _share_of_projection(self, name: str, rows: mx.array) -> mx.array:
        call = self._call
        if rows is not call.own_input:  # an inner projection, as in latent attention
            return self._mixer[name](rows)
        if name not in call.projected:
            self._project_all(name, call.input)
        return call.projected[name][call.sequence]

    def _share_of_rotation(self, _: mx.array, offset: Any) -> mx.array:
        call = self._call
        call.rotations += 1
        return call.rotated[call.rotations - 1][call.sequence]


@dataclass
class _MixerCall:
    """What one call has computed for all rows, each split by sequence, and whose turn it is."""

    layout: Layout
    input: mx.array  # [1, all rows, hidden]
    projected: dict[str, list[mx.array]] = field(default_factory=dict)
    rotated: list[list[mx.array]] = field(default_factory=list)  # queries and keys, as called for
    sequence: int = 0
    own_input: mx.array | None = None
    rotations: int = 0  # how many of `rotated` this sequence has taken


class _ReachedTheCache(Exception):
    """Stops a mixer at its cache, where rows begin to meet."""


class _Positions(NamedTuple):
    """A cache for all rows at once, which takes a mixer as far as its rotated keys."""

    offset: mx.array

    def update_and_fetch(self, *_: mx.array) -> None:
        raise _ReachedTheCache


def packed(module: Any, for_chains: Adapt, for_trees: Adapt) -> Any:
    """A stand-in if `module` is a mixer, and else the module itself."""
    if isinstance(module, nn.Module):
        for name in _OUTPUT_PROJECTIONS:
            if name in module:
                return PackedMixer(module, name, for_chains, for_trees)
    return module


def _is_linear(child: Any) -> bool:
    """Whether it is a linear layer, or an adapter around one."""
    parts = child.modules() if hasattr(child, "modules") else ()
    return any(isinstance(part, nn.Linear | nn.QuantizedLinear | nn.QQLinear) for part in parts)
