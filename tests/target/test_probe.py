"""For which models the probe allows trees and packed passes."""

import logging

import mlx.core as mx
import mlx.nn as nn
import pytest
from mlx_lm.models.cache import KVCache

from dflash2_mlx.kernels.forest import Forest, chain_of
from dflash2_mlx.kernels.sight import Sight
from dflash2_mlx.target.rows import Kept, Layout, Tree
from dflash2_mlx.target.target import Target
from tests.support.tiny import FAMILIES, tiny_target


def takes_trees(model):
    return Target(model, [0, 2]).verdicts.takes_trees


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_takes_trees_and_packs_its_attention(family):
    assert Target(tiny_target(family), [0, 2]).verdicts == (None, True, True, True)


def test_rounding_over_64_layers_is_no_fault():
    model = tiny_target("qwen3_5", num_hidden_layers=64)
    model.set_dtype(mx.bfloat16)
    nn.quantize(model, bits=4)
    assert Target(model).verdicts == (None, True, True, True)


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


def wrong_positions(tree, start):
    return start + mx.arange(len(tree.depths))


def wrong_windows(forest, taps):
    return right_windows(Forest(list(map(chain_of, forest.rows))), taps)


right_windows = Forest.windows


both_precisions = pytest.mark.parametrize("dtype", [mx.float32, mx.bfloat16], ids=str)


@both_precisions
@pytest.mark.parametrize(
    ("owner", "name", "wrong"),
    [
        (Sight, "mask", lambda *_: None),
        (Forest, "windows", wrong_windows),
        (Tree, "positions", wrong_positions),
        (Kept, "moved_of", lambda _, written: [x[:, :, 1:2] for x in written]),
    ],
)
def test_a_wrong_tree_is_noticed(monkeypatch, caplog, owner, name, wrong, dtype):
    model = tiny_target("qwen3_5", full_attention_interval=2)
    model.set_dtype(dtype)
    monkeypatch.setattr(owner, name, wrong)
    assert takes_trees(model) is False
    assert not caplog.records  # by its logits, and not by a crash


@both_precisions
@pytest.mark.parametrize("fault", ["a shared position", "a leak between sequences"])
def test_wrong_packing_is_noticed(monkeypatch, caplog, fault, dtype):
    model, split = tiny_target("qwen3_5", full_attention_interval=2), Layout.split
    model.set_dtype(dtype)
    if "leak" in fault:
        leaking = lambda self, x: split(self, x + x[..., :1, :] * (len(self.rows) > 1) / 16)  # noqa: E731
        monkeypatch.setattr(Layout, "split", leaking)
    else:
        monkeypatch.setattr(
            Layout, "positions", property(lambda self: 2 + mx.arange(sum(self.rows)))
        )
    with caplog.at_level(logging.INFO):
        assert Target(model).verdicts == (None, True, False, False)
    assert not caplog.records


def test_a_crash_in_a_tree_is_logged(monkeypatch, caplog):
    monkeypatch.setattr(Tree, "mask", lambda *_: 1 / 0)
    assert Target(tiny_target()).verdicts == (None, False, True, True)
    assert "gets chains (ZeroDivisionError" in caplog.text


def test_in_16_bits_a_drift_from_plain_steps_is_a_warning(monkeypatch):
    model = tiny_target()
    real = type(model).__call__

    def drifting(self, tokens, cache):
        return real(self, tokens, cache) * min(tokens.shape[1], 2)

    monkeypatch.setattr(type(model), "__call__", drifting)
    assert "other logits" in Target(model).verdicts.fault
    model.set_dtype(mx.bfloat16)
    with pytest.warns(RuntimeWarning, match="Rounding in 16 bits"):
        assert Target(model).verdicts[:2] == (None, True)


def test_the_probe_leaves_no_cache_behind():
    target = Target(tiny_target("qwen3_5"))
    assert target.verdicts.packs
    assert not (target._caches or target._snapshots or target._open)
