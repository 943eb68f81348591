"""For which models the probe allows trees."""

import mlx.core as mx
import mlx.nn as nn
import pytest
from mlx_lm.models.cache import KVCache

from dflash2_mlx.target.parts import find_parts
from dflash2_mlx.target.probe import probe
from dflash2_mlx.target.target import Target
from dflash2_mlx.target.tree import Kept, Tree
from tests.support.tiny import FAMILIES, tiny_target


def takes_trees(model):
    return probe(model, find_parts(model), [0, 2])


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_takes_trees(family):
    assert takes_trees(tiny_target(family)) is True


def test_rounding_over_64_layers_is_no_fault():
    model = tiny_target("qwen3_5", num_hidden_layers=64)
    model.set_dtype(mx.bfloat16)
    nn.quantize(model, bits=4)
    assert takes_trees(model)


@pytest.mark.parametrize(
    ("scaling", "expected"),
    [
        ({"type": "linear"}, True),
        ({"type": "yarn"}, True),
        ({"type": "llama3"}, True),
        ({"type": "dynamic"}, False),
        ({"type": "longrope", "short_factor": [1.0] * 16, "long_factor": [2.0] * 16}, False),
    ],
)
def test_rope_must_not_depend_on_the_length(scaling, expected):
    scaling = scaling | {"factor": 2.0, "original_max_position_embeddings": 64}
    assert takes_trees(tiny_target("llama", rope_scaling=scaling)) is expected


def test_an_unknown_kind_of_cache_takes_no_trees(monkeypatch):
    class Unknown(KVCache):
        pass

    model = tiny_target("llama")
    monkeypatch.setattr(type(model), "make_cache", lambda _: [Unknown() for _ in range(4)])
    assert takes_trees(model) is False


@pytest.mark.parametrize(
    ("owner", "name", "wrong", "dtype"),
    [
        (Tree, "mask", lambda *_: "causal", mx.bfloat16),
        (Tree, "taps", lambda _, n: mx.arange(5)[:, None] + mx.arange(n), mx.bfloat16),
        (Tree, "positions", lambda _, start: start + mx.arange(5), mx.float32),
        (Kept, "moved_of", lambda _, x: x[:, :, 1:2], mx.float32),
    ],
)
def test_a_wrong_tree_is_noticed(monkeypatch, owner, name, wrong, dtype):
    model = tiny_target("qwen3_5", full_attention_interval=2)
    model.set_dtype(dtype)
    monkeypatch.setattr(owner, name, wrong)
    assert takes_trees(model) is False


@pytest.mark.parametrize("scaling", [None, {"type": "dynamic", "factor": 2.0}])
def test_the_answer_is_remembered(monkeypatch, scaling):
    model = tiny_target("llama", rope_scaling=scaling)
    answer = takes_trees(model)
    monkeypatch.delattr(Target, "verify")
    assert takes_trees(model) is answer
