"""What training needs beside serving at Qwen3.8's shapes, counted from the graph of a step."""

import math
from unittest.mock import patch

import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten

from dflash2_mlx.system.memory import array_bytes
from dflash2_mlx.tuning.examples import MOST_ANCHORS, Example
from dflash2_mlx.tuning.student import TUNED, Student
from tests.support.real_shapes import VIEWS, real_decoder, trace_from_memory


def peak_bytes(graph):
    """Of the results that are alive at once, with the operations in the graph's order. Nothing is
    fused and no buffer is used again, so a Mac needs less."""
    owners, sizes, last_use = {}, {}, {}
    for step, event in enumerate(graph):
        inputs = [owners.get(name) for name, *_ in event["inputs"]]
        for name, shape, dtype in event["outputs"]:
            if event["name"] in (VIEWS | {"StopGradient"}) - {"SliceUpdate"}:
                owners[name] = inputs[0]
            else:
                owners[name], sizes[name] = name, (step, math.prod(shape) * dtype.size)
        last_use |= dict.fromkeys(inputs, step)
    changes = np.zeros(len(graph) + 1, np.int64)
    for name, (made, size) in sizes.items():
        changes[made] += size
        changes[last_use.get(name, len(graph) - 1) + 1] -= size
    return changes.cumsum().max()


def test_training_takes_under_3_gb_beside_serving():
    with real_decoder() as decoder:
        drafter, rows = decoder.drafter, MOST_ANCHORS + 2047
        student, tokens = Student(drafter, decoder.proposer), np.ones(MOST_ANCHORS, np.int32)
        context = [[mx.zeros((1, 8, rows, 128), mx.bfloat16) for _ in "kv"] for _ in drafter.layers]
        example = Example(tokens, tokens, 5000, context)

        def step():
            with patch.object(mx, "isfinite", return_value=False):  # which ends it at the gradients
                student.step(example)
            return mx.eval.call_args.args

        graph = trace_from_memory(step, decoder, student, context)
    assert sum(event["name"] == "QuantizedMatmul" for event in graph) > 2 * 5 * 5  # both ways
    tuned = [each.parameters() for path, each in drafter.named_modules() if path.endswith(TUNED)]
    # The factors and Adam's two moments, in float32; and the stock matrices beside tuned ones.
    lasting = 3 * 4 * sum(x.size for _, x in tree_flatten(student.factors)) + example.nbytes
    step_bytes, copy_bytes = peak_bytes(graph), array_bytes(tuned)
    print(f"GB of a step, the rest, a copy: {np.divide([step_bytes, lasting, copy_bytes], 1e9)}")
    assert step_bytes + lasting + copy_bytes < 3e9
