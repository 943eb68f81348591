"""For which models the probe allows drafts, trees and packed passes."""

import logging
from types import SimpleNamespace

import mlx.core as mx
import pytest
from mlx_lm.models import qwen3_moe
from mlx_lm.models.cache import KVCache, make_prompt_cache
from mlx_lm.models.switch_layers import SwitchGLU

from dflash2_mlx.kernels.forest import Forest, chain_of
from dflash2_mlx.kernels.launch import on_metal
from dflash2_mlx.kernels.sight import Sight
from dflash2_mlx.target.rows import Kept, Layout, Tree
from dflash2_mlx.target.target import Target
from tests.support.rounding import PRECISIONS, in_precision, rounding_by_rows
from tests.support.soak import combinations, sized
from tests.support.tiny import FAMILIES, random_prompt, tiny_target

ALL_RIGHT = (None, True, True, True)


def takes_trees(model):
    return Target(model, [0, 2]).verdicts.takes_trees


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_takes_trees_and_packs_its_attention(family):
    assert Target(tiny_target(family), [0, 2]).verdicts == ALL_RIGHT


@combinations(
    family=sized(["qwen3_5_moe"], soak=["qwen3_5_moe", "qwen3_moe", "qwen3_next"]),
    precision=sized(["4 bits"], soak=["4 bits", "bfloat16"]),
)
def test_a_deep_mixture_of_experts_that_only_rounds_is_right(family, precision):
    model = tiny_target(family, num_hidden_layers=sized(24, soak=96), num_experts=16)
    in_precision(model, precision)
    tokens, cache = mx.array([random_prompt(5)]), make_prompt_cache(model)
    with rounding_by_rows():
        steps = mx.concatenate([model(token[None], cache=cache) for token in tokens.T], axis=1)
        drift = (model(tokens) - steps).astype(mx.float32).std() / steps.astype(mx.float32).std()
        assert on_metal() or drift > 0.1  # the logits alone would make it look wrong
        assert Target(model).verdicts == ALL_RIGHT


def misplaced(cache, offset):
    return SimpleNamespace(offset=offset, update_and_fetch=cache.update_and_fetch)


def forgetful(cache):
    return SimpleNamespace(
        offset=cache.offset, update_and_fetch=lambda *kv: cache.update_and_fetch(*kv) and kv
    )


# What an attention layer gets as its mask and cache, when it has several rows.
WRONG_ATTENTION = {
    "positions from 0": lambda mask, cache: (mask, misplaced(cache, 0)),
    "positions off by one": lambda mask, cache: (mask, misplaced(cache, cache.offset + 1)),
    "the cache ignored": lambda mask, cache: (mask, forgetful(cache)),
    "no mask": lambda _, cache: (None, cache),
}


@pytest.mark.parametrize("precision", sized(["4 bits", "float32"], soak=PRECISIONS))
@pytest.mark.parametrize("fault", WRONG_ATTENTION)
def test_one_wrong_layer_is_refused_in_any_precision(fault, precision):
    # Qwen3.8's RoPE, which turns a quarter of each head, and most of that slowly.
    rope = {"type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25}
    model = tiny_target("qwen3_5", full_attention_interval=2, head_dim=256, rope_parameters=rope)
    layer = in_precision(model, precision).layers[3].self_attn

    class Wrong(type(layer)):
        def __call__(self, x, mask, cache):
            if x.shape[1] > 1 and cache.offset:
                mask, cache = WRONG_ATTENTION[fault](mask, cache)
            return super().__call__(x, mask, cache)

    object.__setattr__(layer, "__class__", Wrong)
    with rounding_by_rows():
        said = Target(model).verdicts.fault
    assert ("leave a trace" if fault == "no mask" else "layers.3.self_attn.o_proj") in said


def with_the_first_rows_experts(real, self, x):
    experts = mx.argsort(-self.gate(x)[:, :1])[..., : self.top_k]
    return self.switch_mlp(x, mx.broadcast_to(experts, (*x.shape[:2], self.top_k))).mean(-2)


def with_the_first_rows_weights(real, self, x):
    scores = mx.softmax(self.gate(x), axis=-1)
    experts = mx.argsort(-scores)[..., : self.top_k]
    weights = mx.take_along_axis(scores, experts, -1)[:, :1, :, None]
    return (self.switch_mlp(x, experts) * weights).sum(-2)


@pytest.mark.parametrize("precision", sized(["4 bits"], soak=PRECISIONS))
@pytest.mark.parametrize(
    ("owner", "wrong"),
    [
        (qwen3_moe.Qwen3MoeSparseMoeBlock, with_the_first_rows_experts),
        (qwen3_moe.Qwen3MoeSparseMoeBlock, with_the_first_rows_weights),
        (qwen3_moe.Model, lambda real, self, x, cache: real(self, x, cache) * min(x.shape[1], 2)),
        (SwitchGLU, lambda real, self, x, experts: real(self, x + x[:, :1] / 4, experts)),
    ],
    ids=["experts", "their weights", "logits", "a product"],
)
def test_rows_that_meet_outside_a_mixer_are_refused(monkeypatch, owner, wrong, precision):
    model, real = in_precision(tiny_target("qwen3_moe"), precision), owner.__call__
    monkeypatch.setattr(owner, "__call__", lambda *call, **named: wrong(real, *call, **named))
    with rounding_by_rows():
        assert "several rows at once" in Target(model).verdicts.fault


def test_a_recurrence_that_restarts_is_refused(monkeypatch):
    model = in_precision(tiny_target("qwen3_5"), "4 bits")

    def forgetting(x, shape, dtype):
        return mx.zeros(shape, dtype) if x is None or x.ndim == 4 else x  # the state alone

    monkeypatch.setattr("dflash2_mlx.target.recurrent._or_zeros", forgetting)
    with rounding_by_rows():
        assert "layers.0.linear_attn.out_proj" in Target(model).verdicts.fault


def test_a_model_that_multiplies_row_by_row_is_right():
    sizes = {"state_size": 16, "conv_kernel": 4, "time_step_rank": 8}
    model = tiny_target("mamba", use_bias=False, use_conv_bias=True, **sizes)
    assert Target(model).verdicts.fault is None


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
    with rounding_by_rows():
        assert takes_trees(model) is False
    assert not caplog.records  # by its values, and not by a crash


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
    with caplog.at_level(logging.INFO), rounding_by_rows():
        assert Target(model).verdicts == (None, True, False, False)
    assert not caplog.records


def test_a_crash_in_a_tree_is_logged(monkeypatch, caplog):
    monkeypatch.setattr(Tree, "mask", lambda *_: 1 / 0)
    assert Target(tiny_target()).verdicts == (None, False, True, True)
    assert "gets chains (ZeroDivisionError" in caplog.text
