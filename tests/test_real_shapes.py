"""A cycle of Qwen3.8-27B in 4 bits with the kernels on, counted from its graph. Nothing runs."""

import json
import math
from importlib.util import find_spec
from unittest.mock import DEFAULT, patch

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from mlx.utils import tree_flatten
from mlx_lm.models import qwen3_5

from dflash2_mlx.decoding.drafting import Drafting
from dflash2_mlx.decoding.pair import Pair
from dflash2_mlx.decoding.prefix import Prefix
from dflash2_mlx.decoding.record import Record
from dflash2_mlx.decoding.sequence import Sequence
from dflash2_mlx.decoding.settings import Settings
from dflash2_mlx.drafter.model import Drafter
from dflash2_mlx.kernels.choice import METAL
from dflash2_mlx.kernels.tree_delta import tree_delta
from dflash2_mlx.sampling.acceptance import choose_rule
from dflash2_mlx.sampling.proposal import Proposal
from dflash2_mlx.target import tree_mixer
from dflash2_mlx.target.caches.cache import TargetCache
from dflash2_mlx.target.caches.options import CacheOptions
from dflash2_mlx.target.parts import find_parts
from dflash2_mlx.tools.bench.official import with_our_weights
from tests.support import CHECKPOINTS, read_config
from tests.support.graphs import primitives, traced

CONTEXT, KEPT = 4000, 5
# Of z-lab's drafter in `dflash` 0.1.0, on a CPU's graph. The last test checks it.
OFFICIAL_PRIMITIVES = 1885
VIEWS = "Broadcast ExpandDims Flatten Reshape Slice SliceUpdate Split Squeeze Transpose Unflatten"


@pytest.fixture(autouse=True)
def nothing_is_evaluated():
    # MLX cannot export `contiguous`, which copies three rows of a convolution's state.
    with patch.multiple(mx, eval=DEFAULT, async_eval=DEFAULT, contiguous=lambda array: array):
        yield


@pytest.fixture
def pair_and_model():
    config = json.loads((CHECKPOINTS / "mlx-community--Qwen3.8-27B-4bit/config.json").read_text())
    model = qwen3_5.Model(qwen3_5.ModelArgs.from_dict(config))
    drafter = Drafter(read_config(CHECKPOINTS / "z-lab--Qwen3.8-27B-DFlash2/config.json"))
    for module in (model, drafter):
        nn.quantize(module, bits=4)
        module.set_dtype(mx.bfloat16)
        module.eval()
    return Pair(find_parts(model), drafter, METAL, Record(), True), model


def trace_from_memory(function, *owners):
    """Traces `function` with every array held by `owners` as an input, in place of its graph."""
    slots, seen, stack = [], set(), list(owners)
    while stack:
        if id(owner := stack.pop()) in seen:
            continue
        seen.add(id(owner))
        if hasattr(owner, "__dict__") and type(owner).__module__.startswith(("mlx", "dflash")):
            stack.append(vars(owner))
        if isinstance(owner, dict | list):
            for key, value in owner.items() if isinstance(owner, dict) else enumerate(owner):
                if isinstance(value, mx.array):
                    slots.append((owner, key))
                else:
                    stack.append(value)

    def with_inputs(*arrays):
        for (owner, key), array in zip(slots, arrays, strict=True):
            owner[key] = array
        return [leaf for _, leaf in tree_flatten(function()) if isinstance(leaf, mx.array)]

    return traced(
        with_inputs, *(mx.zeros(owner[key].shape, owner[key].dtype) for owner, key in slots)
    )


def bytes_read(graph):
    """Of weights, caches and states, once for each operation that reads them."""

    def size(array):
        return math.prod(array[1]) * array[2].size

    produced = {output[0] for event in graph for output in event["outputs"]}
    resident = {a[0]: size(a) for event in graph for a in event["inputs"] if a[0] not in produced}
    total = 0
    for event in graph:
        sizes = [resident.get(array[0], 0) for array in event["inputs"]]
        if event["name"] in VIEWS.split():
            resident |= {output[0]: min(sizes[0], size(output)) for output in event["outputs"]}
        else:
            total += (
                min(sizes[0], size(event["outputs"][0]))
                if event["name"] == "Gather"
                else sum(sizes)
            )
    return total


def prefix_at_context(pair, model):
    prefix = Prefix(model, TargetCache(model, CacheOptions()), pair)
    prefix.read([1])
    for entry in prefix._target.cache.entries:
        if hasattr(entry, "offset"):
            entry.state = (*(mx.zeros((1, 4, 4096, 256), mx.bfloat16) for _ in "kv"), CONTEXT)
    if pair:
        prefix._proposer.extend(mx.zeros((CONTEXT, 25600), mx.bfloat16))
        prefix._proposer.catch_up()
        prefix._proposer.extend(mx.zeros((KEPT, 25600), mx.bfloat16))
    return prefix


def walk(prefix):
    return Drafting(prefix, choose_rule(None, (), True)).walk([1], 7)


def test_a_cycle_reads_little_more_than_a_plain_step(pair_and_model):
    pair, model = pair_and_model
    plain, drafting = prefix_at_context(None, model), prefix_at_context(pair, model)

    def cycle():
        logits = drafting.verify(1, walk(drafting))
        drafting.keep([1] * (KEPT - 1), list(range(1, KEPT)))
        drafting.close_block()
        return logits, drafting.target_arrays

    step = bytes_read(trace_from_memory(lambda: plain.verify(1, Proposal.certain([])), plain))
    ratio = bytes_read(trace_from_memory(cycle, drafting)) / step
    print(f"plain step {step / 1e9:.2f} GB; a cycle {ratio:.3f} of that")
    assert 14e9 < step < 16e9
    assert 1.1 < ratio <= 1.15


@pytest.mark.parametrize(
    ("options", "waits"),
    [({"block_size": 8}, 1), ({"block_size": 8, "proposal": "tree"}, 2), ({}, 2)],
)
def test_the_hosts_waits_in_a_cycle(pair_and_model, options, waits):
    prefix, real_array = prefix_at_context(*pair_and_model), np.array
    for _ in range(3):
        prefix.pair.record.experience["greedy"].costs_at(0).record_pass(1, False, 1.0)

    def read(array, *arguments):
        if not isinstance(array, mx.array) or not primitives(array):
            return real_array(array, *arguments)
        awaited = tree_flatten([call.args for call in mx.eval.call_args_list])
        assert any(array is each for _, each in awaited), "a read that is a wait of its own"
        return (np.arange(array.size) % 16 * 9).reshape(array.shape)

    sequence = Sequence(prefix, [1], Settings(**{"block_size": "auto"} | options))
    sequence.tokens.append(2)  # the reply's first
    mx.eval.reset_mock()
    with patch.object(np, "array", read), patch.object(tree_mixer, "choose_tree_delta") as choose:
        choose.return_value = tree_delta
        trace_from_memory(lambda: [token.logits for token in sequence.advance()], prefix)
    assert sequence.generated + sequence.refused > 2  # it verified drafts
    assert mx.eval.call_count == waits


def test_the_drafter_has_half_the_official_primitives_at_most(pair_and_model):
    prefix = prefix_at_context(*pair_and_model)
    names = [event["name"] for event in trace_from_memory(lambda: walk(prefix).tokens, prefix)]
    print(f"{len(names)} primitives")
    assert names.count("CustomKernel") == 5 * 4 + 4
    assert len(names) <= OFFICIAL_PRIMITIVES / 2


@pytest.mark.skipif(find_spec("dflash") is None, reason="z-lab's dflash package is not installed")
@pytest.mark.skipif(
    mx.metal.is_available(), reason="Metal fuses norms and attention: another count"
)
def test_the_official_count(pair_and_model):
    from dflash import model_mlx

    pair, model = pair_and_model
    official = with_our_weights(model_mlx, pair.drafter).bind(model)
    cache, block = official.make_cache(), mx.array([[1] * 8])
    official.propose(block, mx.zeros((1, CONTEXT, 25600), mx.bfloat16), cache, 0.0, 1)
    features = [mx.zeros((1, KEPT, 25600), mx.bfloat16)]
    graph = trace_from_memory(
        lambda: official.propose(block, features[0], cache, 0.0, 1)[0], official, cache, features
    )
    assert len(graph) == OFFICIAL_PRIMITIVES
