"""Looking inside a model without changing it."""

import copy
from collections.abc import Callable, Collection, Iterable
from functools import partial
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn


class Call(NamedTuple):
    input: mx.array
    output: mx.array


# The calls of one pass, by the `id` of the module: modules are dicts, and cannot be keys.
Tape = dict[int, Call]


class RecordingView:
    """A model whose chosen modules are recorded, and in which `adapt` may replace any module.

    Only the modules and lists on the way to those are copied, and all arrays are shared.
    """

    def __init__(
        self,
        model: nn.Module,
        recorded: Iterable[nn.Module],
        adapt: Callable[[Any], Any] = lambda module: module,
    ) -> None:
        self._adapt = adapt
        self._recorded = {id(module) for module in recorded}
        self._tape: Tape = {}
        self._started: Collection[int] = ()
        self._model: Callable[..., mx.array] = self._view_of(model)

    def __call__(
        self, tokens: mx.array, cache: list[Any], start_at: Iterable[nn.Module] = ()
    ) -> tuple[mx.array, Tape]:
        """Logits `[rows, vocab]` for tokens `[rows]`, and what was recorded.

        At each recorded module in `start_at`, the GPU starts on the graph built so far.
        """
        self._started = {id(module) for module in start_at}
        try:
            return self._model(tokens[None], cache=cache).squeeze(0), dict(self._tape)
        finally:
            self._tape.clear()

    def _view_of(self, node: Any) -> Any:
        if not isinstance(node, dict | list):
            return node
        view = node
        for key, child in node.items() if isinstance(node, dict) else enumerate(node):
            if (child_view := self._view_of(child)) is not child:
                view = copy.copy(node) if view is node else view
                view[key] = child_view
        view = self._adapt(view)
        if id(node) in self._recorded:
            return _Recorder(view, partial(self._record, id(node)))
        return view

    def _record(self, key: int, call: Call) -> None:
        self._tape[key] = call
        if key in self._started:
            mx.async_eval(call.output)


class _Recorder:
    def __init__(self, module: Any, record: Callable[[Call], None]) -> None:
        self._module, self._record = module, record

    def __call__(self, x: mx.array, *args: Any, **kwargs: Any) -> Any:
        result = self._module(x, *args, **kwargs)
        # Some layers return more than their hidden rows, which come first.
        self._record(Call(x, result[0] if isinstance(result, tuple) else result))
        return result

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)
