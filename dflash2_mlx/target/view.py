"""Looking inside a model without changing it."""

import copy
from collections.abc import Callable, Collection, Hashable, Mapping
from functools import partial
from typing import Any

import mlx.core as mx
import mlx.nn as nn

# The recorded outputs of one pass, by label.
Tape = dict[Hashable, mx.array]


def view_of(node: Any, replace: Callable[[Any, Any], Any]) -> Any:
    """A model, or a part of one, in which `replace(original, view)` stands for each module.

    Only the modules and lists on the way to a replaced one are copied. All arrays are shared.
    """
    if not isinstance(node, dict | list):
        return node
    view = node
    for key, child in node.items() if isinstance(node, dict) else enumerate(node):
        if (child_view := view_of(child, replace)) is not child:
            view = copy.copy(node) if view is node else view
            view[key] = child_view
    return replace(node, view)


class RecordingView:
    """A model whose `recorded` modules write to a tape, and whose modules `adapt` may replace."""

    def __init__(
        self,
        model: nn.Module,
        recorded: Mapping[Any, nn.Module],
        adapt: Callable[[Any], Any] = lambda module: module,
    ) -> None:
        self._tape: Tape = {}
        self._start_at: Collection[Hashable] = ()
        labels = {id(module): label for label, module in recorded.items()}  # modules are unhashable

        def replace(original: Any, view: Any) -> Any:
            if id(original) not in labels:
                return adapt(view)
            return _Recorder(adapt(view), partial(self._record, labels[id(original)]))

        self._model: Callable[..., mx.array] = view_of(model, replace)

    def __call__(
        self, tokens: mx.array, cache: list[Any], start_at: Collection[Hashable] = ()
    ) -> tuple[mx.array, Tape]:
        """Logits `[rows, vocab]` for tokens `[rows]`, and what was recorded.

        At each label in `start_at`, the device starts on the graph built so far.
        """
        self._start_at = start_at
        try:
            return self._model(tokens[None], cache=cache).squeeze(0), dict(self._tape)
        finally:
            self._tape.clear()

    def _record(self, label: Hashable, output: mx.array) -> None:
        self._tape[label] = output
        if label in self._start_at:
            mx.async_eval(output)


class _Recorder:
    def __init__(self, module: Any, record: Callable[[mx.array], None]) -> None:
        self._module, self._record = module, record

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        result = self._module(*args, **kwargs)
        # Some layers return more than their hidden rows, which come first.
        self._record(result[0] if isinstance(result, tuple) else result)
        return result

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)
