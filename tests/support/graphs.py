"""What MLX is asked to do: the host's waits, and the primitives of a lazy graph."""

import io
import re
from collections import Counter
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten

_READS = ("item", "tolist", "__int__", "__float__", "__bool__", "__index__")


def primitives(*trees):
    """Counts, by name, the operations that evaluating the arrays in `trees` would run."""
    text = io.StringIO()
    mx.export_to_dot(text, *_arrays_in(trees))
    return Counter(re.findall(r'label ="(\w+)", shape=rectangle', text.getvalue()))


@contextmanager
def counted_waits():
    """Yields a list that grows at each `mx.eval`, and at each read of an array that is not ready.

    An array is not ready while it is lazy, or if it was started after the last `mx.eval`.
    """
    waits, running = [], []

    def is_unready(read):
        arrays = _arrays_in(read)
        return any(a is b for a in arrays for b in running) or (arrays and primitives(arrays))

    def counting(name, real):
        def function(*args, **options):
            if name == "async_eval":
                running.extend(array for array in _arrays_in(args) if primitives(array))
            elif name == "eval" or is_unready(args[:1]):
                waits.append(name)
                running.clear()
            return real(*args, **options)

        return function

    watched = [(mx, "eval"), (mx, "async_eval"), (np, "array"), (np, "asarray")]
    with ExitStack() as stack:
        for owner, name in [*watched, *((mx.array, name) for name in _READS)]:
            if hasattr(owner, name):
                stack.enter_context(patch.object(owner, name, counting(name, getattr(owner, name))))
        yield waits


def _arrays_in(trees):
    return [leaf for _, leaf in tree_flatten(trees) if isinstance(leaf, mx.array)]


def traced(function, *inputs):
    """MLX's record of each primitive that `function` would run. Nothing is evaluated."""
    events = []
    mx.export_function(events.append, function, *inputs)
    return [event for event in events if event["type"] == "primitive"]


def operations(function, *inputs):
    """Each primitive's name, and the shape of its first output."""
    return [(event["name"], event["outputs"][0][1]) for event in traced(function, *inputs)]
