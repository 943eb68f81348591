"""What MLX is asked to do: the host's waits, and the primitives of a lazy graph."""

import io
import re
from collections import Counter
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import mlx.core as mx
from mlx.utils import tree_flatten

_READS = ("item", "tolist", "__int__", "__float__", "__bool__", "__index__")


def primitives(*trees):
    """Counts, by name, the operations that evaluating the arrays in `trees` would run."""
    arrays = [leaf for _, leaf in tree_flatten(trees) if isinstance(leaf, mx.array)]
    text = io.StringIO()
    mx.export_to_dot(text, *arrays)
    return Counter(re.findall(r'label ="(\w+)", shape=rectangle', text.getvalue()))


@contextmanager
def counted_waits():
    """Yields a list that grows at each `mx.eval`, and at each read of an array still lazy."""
    waits = []

    def counting(name, real):
        def function(first, *args):
            if name == "eval" or primitives(first):
                waits.append(name)
            return real(first, *args)

        return function

    with ExitStack() as stack:
        for owner, name in [(mx, "eval"), *((mx.array, name) for name in _READS)]:
            if hasattr(owner, name):
                stack.enter_context(patch.object(owner, name, counting(name, getattr(owner, name))))
        yield waits


def traced(function, *inputs):
    """MLX's record of each primitive that `function` would run. Nothing is evaluated."""
    events = []
    mx.export_function(events.append, function, *inputs)
    return [event for event in events if event["type"] == "primitive"]


def operations(function, *inputs):
    """Each primitive's name, and the shape of its first output."""
    return [(event["name"], event["outputs"][0][1]) for event in traced(function, *inputs)]
