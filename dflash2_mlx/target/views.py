"""The model as each kind of pass sees it: shallow copies, with stand-ins for some modules."""

from collections.abc import Callable, Collection
from functools import cached_property, partial
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from ..kernels.choice import TargetKernels
from ..kernels.row_rope import RowRope
from .attention import AttentionLayers, rotates_by_position
from .delta import DeltaLayer, is_gated_delta
from .mamba import MambaLayer, is_mamba
from .packing import packed
from .parts import Adapt, view_of
from .share import Relay, Tape, hidden_of, with_hidden

# After a wait the device idles while a graph is built. So it can be started after the first layer,
# the second, and then after this many each time.
_LAYERS_PER_START = 4


class RecordingView:
    """A model whose `recorded` layers write to a tape, and whose modules `adapt` may replace."""

    def __init__(
        self, model: nn.Module, recorded: Collection[int], adapt: Adapt, relay: Relay
    ) -> None:
        self._tape: Tape = {}
        self._relay = relay
        self._start_at: Collection[int] = ()
        # Modules are unhashable.
        indices = {id(model.layers[index]): index for index in (*recorded, *relay)}

        def replace(original: Any, view: Any) -> Any:
            if id(original) not in indices:
                return adapt(view)
            return _Recorder(adapt(view), partial(self._record, indices[id(original)]))

        self._model: Callable[..., mx.array] = view_of(model, replace)

    def __call__(
        self, tokens: mx.array, cache: list[Any], start_at: Collection[int] = ()
    ) -> tuple[mx.array, Tape]:
        """Logits `[rows, vocab]` for tokens `[rows]`, and what was recorded.

        After each layer in `start_at`, the device starts on the graph built so far.
        """
        self._start_at = start_at
        try:
            return self._model(tokens[None], cache=cache).squeeze(0), dict(self._tape)
        finally:
            self._tape.clear()

    def _record(self, index: int, output: mx.array) -> mx.array:
        if index in self._relay:
            output = self._relay[index](output, self._tape)
        self._tape[index] = output
        if index in self._start_at:
            mx.async_eval(output)
        return output


class _Recorder:
    def __init__(self, module: Any, record: Callable[[mx.array], mx.array]) -> None:
        self._module, self._record = module, record

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        result = self._module(*args, **kwargs)
        return with_hidden(result, self._record(hidden_of(result)))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


class Views:
    """One model's views. Each is made when it is first needed."""

    def __init__(
        self,
        model: nn.Module,
        layer_ids: tuple[int, ...],
        kernels: TargetKernels,
        exact: bool,
        relay: Relay,
    ) -> None:
        """With `exact`, the mixers give a row the same bits in any pass."""
        self._model, self._layer_ids, self._relay = model, layer_ids, relay
        self._attention = AttentionLayers(kernels.attention, exact)
        self._choose_delta = kernels.exact_delta if exact else kernels.delta
        self.starts = {0, *range(1, len(model.layers) - 1, _LAYERS_PER_START)}

    @cached_property
    def reading(self) -> RecordingView:
        return RecordingView(self._model, self._layer_ids, lambda module: module, self._relay)

    @cached_property
    def chain(self) -> RecordingView:
        return self._verifying(self._for_a_chain)

    @cached_property
    def tree(self) -> RecordingView:
        return self._verifying(self._for_a_tree)

    @cached_property
    def packed(self) -> RecordingView:
        return self._verifying(self._for_several)

    @cached_property
    def packed_by_replicas(self) -> RecordingView:
        """For a model whose attention layers work on their keys between the cache and the call."""
        return self._verifying(self._by_replicas)

    def _verifying(self, adapt: Adapt) -> RecordingView:
        return RecordingView(self._model, {*self._layer_ids, *self.starts}, adapt, self._relay)

    def _for_a_chain(self, module: Any) -> Any:
        return self._recurrent(module) or self._attention.for_one(module)

    def _for_a_tree(self, module: Any) -> Any:
        return RowRope(module) if rotates_by_position(module) else self._for_a_chain(module)

    def _for_several(self, module: Any) -> Any:
        stand_in = self._attention.for_several(module)
        return self._by_replicas(module) if stand_in is module else stand_in

    def _by_replicas(self, module: Any) -> Any:
        return self._recurrent(module) or packed(module, self._for_a_chain, self._for_a_tree)

    def _recurrent(self, module: Any) -> DeltaLayer | MambaLayer | None:
        """A recurrent layer's stand-in, which serves every kind of pass."""
        if is_gated_delta(module):
            return DeltaLayer(module, self._choose_delta)
        return MambaLayer(module, self._choose_delta) if is_mamba(module) else None
