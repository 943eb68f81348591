"""What each layer of a model takes from the others, and so where the model can be cut."""

import io
from functools import partial
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten
from mlx_lm.models.cache import make_prompt_cache

from ..target.parts import view_of
from ..target.share import hidden_of, with_hidden
from ..target.stand_ins import standing_in


class Uncuttable(Exception):
    """Its text says why."""


class Wires(NamedTuple):
    """Of one layer."""

    entries: list[int]  # the places of the caches that it is given
    lender: int  # the first layer whose keys or cache it uses, which is often itself
    dtype: mx.Dtype  # of its output
    extras: int | None  # how many values it returns beside that; None if it returns no tuple


def wiring(model: nn.Module) -> list[Wires]:
    """From a pass that never runs."""
    trace = _Trace(make_prompt_cache(model))
    indices = {id(layer): index for index, layer in enumerate(model.layers)}

    def replace(original: Any, view: Any) -> Any:
        if id(original) not in indices:
            return view
        return standing_in(view, partial(trace.call, indices[id(original)], view))

    logits = view_of(model, replace)(mx.array([[0]]), cache=list(trace.caches))
    if len(trace.wires) != len(model.layers):
        raise Uncuttable("it does not call each of its layers once")
    if _marks_in(logits) != 1:
        raise Uncuttable("its head reads more than the last layer's output")
    if {place for each in trace.wires for place in each.entries} != set(range(len(trace.caches))):
        raise Uncuttable("it has a cache that belongs to no one layer")
    if len({str(each.dtype) for each in trace.wires}) > 1:
        raise Uncuttable("its layers give rows of different types")
    return trace.wires


def cuts_of(wires: list[Wires]) -> list[int]:
    """The layers, other than the first, with which a stage can begin."""
    return [cut for cut in range(1, len(wires)) if all(w.lender >= cut for w in wires[cut:])]


class _Trace:
    """Each layer's output is replaced by a mark, which shows in the graph of whatever uses it."""

    def __init__(self, caches: list[Any]) -> None:
        self.caches = caches
        self.wires: list[Wires] = []
        self._output: mx.array | None = None
        self._lent: list[tuple[Any, int]] = []  # caches and returned arrays, with their layers

    def call(self, index: int, layer: nn.Module, *args: Any, **options: Any) -> Any:
        if index != len(self.wires) or not args:
            raise Uncuttable("it does not call each of its layers once")
        if index and args[0] is not self._output:
            raise Uncuttable(f"it works on the rows between layers {index - 1} and {index}")
        given = _leaves([args[1:], options])
        lender = min((self._lender(each, index) for each in given), default=index)
        entries = [place for place, own in enumerate(self.caches) if any(own is x for x in given)]

        result = layer(*args, **options)
        output = hidden_of(result)
        if not isinstance(output, mx.array) or output.shape != args[0].shape:
            raise Uncuttable(f"layer {index} gives something other than it takes")
        extras = result[1:] if isinstance(result, tuple) else None
        self._lent += [(self.caches[place], index) for place in entries]
        self._lent += [(each, index) for each in _leaves(extras) if isinstance(each, mx.array)]
        count = None if extras is None else len(extras)
        self.wires.append(Wires(entries, lender, output.dtype, count))
        self._output = mx.arctanh(mx.zeros_like(output))
        return with_hidden(result, self._output)

    def _lender(self, value: Any, index: int) -> int:
        for lent, lender in self._lent:
            if lent is value:
                return lender
        if isinstance(value, mx.array):
            return 0 if _marks_in(value) else index
        is_plain = isinstance(value, str | int | float | None)
        # Any other object may carry something from layer to layer.
        return index if is_plain or any(value is each for each in self.caches) else 0


def _leaves(tree: Any) -> list[Any]:
    return list(dict(tree_flatten(tree)).values())


def _marks_in(array: mx.array) -> int:
    mx.export_to_dot(graph := io.StringIO(), array)
    return graph.getvalue().count("ArcTanh")
