"""The published configs, and the keys that must not be ignored."""

import json
import math

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from mlx.utils import tree_flatten
from mlx_lm.models.rope_utils import initialize_rope

from dflash2_mlx import DFlashError
from dflash2_mlx.decoding.drafting import proposer_for
from dflash2_mlx.drafter.backbone import rope_layer
from dflash2_mlx.drafter.formats.block_config import parse_rope
from dflash2_mlx.drafter.formats.checkpoint import drafter_bytes, empty_network
from dflash2_mlx.drafter.formats.source import parse_config
from tests.support import CHECKPOINTS, read_config
from tests.support.layouts import speculators
from tests.support.tiny import DRAFTER, tiny_drafter, tiny_target

LAGUNA_XS, LAGUNA_S = "poolside--Laguna-XS-2.1-DFlash", "poolside--Laguna-S-2.1-DFlash"
NEMOTRON = "nvidia--NVIDIA-Nemotron-3.5-Lightning-30B-A3B-NVFP4-DFlash"
MIMO = "XiaomiMiMo--MiMo-V2.5-Pro-FP4-DFlash"
QWEN38 = (8, 248070, (5, 19, 33, 47, 61), [2048] * 5, [False] * 5, 1e7, 256)
QWEN36 = (8, 248077, (1, 6, 11, 16, 22, 27, 32, 37), [2048] * 6, [False] * 6, 1e7, 256)
FULL_5, FULL_8 = ([None] * 5, [False] * 5), ([None] * 8, [False] * 8)
MIXED_5 = ([2048] * 4 + [None], [True] * 4 + [False])
# block, mask, taps, windows, causal, theta, selector rank
PUBLISHED = {
    "z-lab--Qwen3.8-27B-DFlash2": QWEN38,
    "seabit-ai--Qwen3.8-27B-DFlash2-4bit": QWEN38,
    "incoai--Qwen3.6-35B-A3B-DFlash2": QWEN36,
    "mlx-community--Qwen3.6-35B-A3B-DFlash2-4bit": QWEN36,
    "z-lab--Muse-Glimmer-30B-DFlash2": (16, 201818, (1, 13, 25, 37, 49), *QWEN38[3:5], 5e5, 256),
    "nchapman--Qwen3.5-4B-DFlash2": (16, 248077, (1, 9, 16, 23, 28), *FULL_5, 1e4, 256),
    "unpublished--speculators-dflash-example": (16, 248077, (0, 9, 18, 27, 36), *FULL_8, 1e7, 0),
    "z-lab--LLaMA3.1-8B-Instruct-DFlash-UltraChat": (
        10,
        128002,
        (1, 8, 15, 22, 29),
        *FULL_5,
        1e6,
        0,
    ),
    "z-lab--Qwen3-4B-DFlash-b16": (16, 151669, (1, 9, 17, 25, 33), *FULL_5, 1e6, 0),
    "z-lab--Qwen3.5-4B-DFlash": (
        *(16, 248077, tuple(range(1, 30, 4))),
        *([4096] * 5 + [None], [True] * 5 + [False], 1e7, 0),
    ),
    "z-lab--Qwen3.6-27B-DFlash": (16, 248070, (1, 16, 31, 46, 61), *MIXED_5, 1e7, 0),
    "z-lab--Qwen3.6-35B-A3B-DFlash": (16, 248070, (1, 10, 19, 28, 37), *FULL_8, 1e7, 0),
    "z-lab--gemma-4-26B-A4B-it-DFlash": (16, 4, (1, 6, 11, 17, 22, 27), *MIXED_5, 1e6, 0),
    "z-lab--gpt-oss-20b-DFlash": (8, 200000, (1, 6, 11, 16, 21), *FULL_8, 1.5e5, 0),
    "RedHatAI--gemma-4-31B-it-speculator.dflash": (8, 4, (0, 16, 28, 46, 57), *FULL_5, 1e4, 0),
    LAGUNA_XS: (16, 12, (1, 13, 25, 33, 39), [512] * 5, [True] * 5, 5e5, 0),
    LAGUNA_S: (16, 12, (1, 10, 19, 29, 38, 47), [512] * 6, [True] * 6, 5e5, 0),
    NEMOTRON: (8, 990, (1, 5, 19, 29, 41, 51), [None] * 6, [False] * 6, 1e4, 0),
    MIMO: (8, 151669, (0, 15, 31, 47, 69), [1024] * 5, [False] * 5, 1e4, 0),
}
USUAL = {"bias": False, "multiplier": 1, "cap": 0, "rope": ("default", 1)}
USUAL |= {"rotated": 1, "sinks": False, "values": 1, "drafted": None, "scaled": True}
UNUSUAL = {
    "nchapman--Qwen3.5-4B-DFlash2": {"scaled": False},
    # Its config says that a quarter rotates, but it was trained with the whole head.
    "unpublished--speculators-dflash-example": {"scaled": False},
    "RedHatAI--gemma-4-31B-it-speculator.dflash": {"scaled": False, "drafted": 32000},
    NEMOTRON: {"rope": ("yarn", 128)},
    MIMO: {"rotated": 0.5, "sinks": True, "values": 0.612},
    "z-lab--Muse-Glimmer-30B-DFlash2": {"multiplier": 0.19611613513818404, "cap": 20},
    "z-lab--Qwen3.6-35B-A3B-DFlash": {"rope": ("yarn", 64)},
    "z-lab--gemma-4-26B-A4B-it-DFlash": {"cap": 30},
    "z-lab--gpt-oss-20b-DFlash": {"bias": True, "rope": ("yarn", 32)},
}


def raw_config(name):
    return json.loads(next((CHECKPOINTS / name).glob("config*.json")).read_text())


def published(name):
    return read_config(next((CHECKPOINTS / name).glob("config*.json")))


def test_no_published_drafter_is_left_out():
    assert {path.name for path in CHECKPOINTS.iterdir() if "dflash" in path.name.lower()} == {
        *PUBLISHED
    }


@pytest.mark.parametrize("name", PUBLISHED)
def test_published_configs(name):
    c = published(name)
    layout = (c.block_size, c.mask_token_id, c.target_layer_ids, [*c.windows], [*c.causal])
    assert (*layout, c.rope.theta, c.selector_rank) == PUBLISHED[name]
    assert USUAL | UNUSUAL.get(name, {}) == {
        "bias": c.attention_bias,
        "multiplier": c.output_multiplier,
        "cap": c.final_logit_softcapping,
        "rope": (c.rope.kind, c.rope.factor),
        "rotated": c.rope.dims / c.head_dim,
        "sinks": c.attention_sinks,
        "values": c.attention_value_scale,
        "drafted": c.draft_vocab_size,
        "scaled": c.takes_target_scale,
    }
    assert not c.sample_from_anchor


@pytest.mark.parametrize(
    ("name", "tensors"), [(LAGUNA_XS, 58), (LAGUNA_S, 69), (NEMOTRON, 70), (MIMO, 63)]
)
def test_a_vendors_config_gives_the_published_number_of_tensors(name, tensors):
    names = shapes_of(empty_network(published(name)))
    parts_of_qkv_proj = ("k_proj.weight", "v_proj.weight") if "Laguna" in name else ()
    assert sum(not each.endswith(parts_of_qkv_proj) for each in names) == tensors


def test_a_vendors_config_gives_the_published_size():
    def parameters(name):
        return sum(map(math.prod, shapes_of(empty_network(published(name))).values()))

    assert parameters(LAGUNA_XS) == 462_064_896
    assert round(parameters(LAGUNA_S) / 1e9, 2) == 1.11
    header = 1_666_731_848 - 2 * parameters(NEMOTRON)  # of its copy in bfloat16
    assert 70 * 90 < header < 70 * 120
    assert drafter_bytes(published(NEMOTRON), None) == 2 * parameters(NEMOTRON)
    table = 131072 * 2688
    packed = drafter_bytes(published(NEMOTRON), 4) - 2 * table
    assert packed == pytest.approx((parameters(NEMOTRON) - table) * 4.5 / 8, rel=1e-3)


def test_nemotrons_dspark_and_its_dflash_without_a_block_size():
    c = published(NEMOTRON.replace("DFlash", "DSpark"))
    assert (c.kind, c.markov_rank, c.block_size, c.sample_from_anchor) == ("DSpark", 512, 8, False)
    assert (c.windows, c.causal) == ((1024,) * 6, (True,) * 6)
    assert c.attention_sinks and c.has_embed_tokens
    assert parse_config(raw_config(NEMOTRON) | {"block_size": None}, "") == published(NEMOTRON)


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        (LAGUNA_XS, "gating", "per-element"),
        (LAGUNA_XS, "num_experts", 8),
        (LAGUNA_XS, "sliding_window_base", "fixed_anchor"),
        (LAGUNA_S, "sliding_windows", [512] * 5 + [64]),
        (NEMOTRON, "has_lm_head", True),
        (MIMO, "v_head_dim", 64),
        (MIMO, "use_aux_hidden_state", False),
    ],
)
def test_a_vendors_variant_is_refused(name, key, value):
    with pytest.raises(DFlashError, match=f"{key} is"):
        parse_config(raw_config(name) | {key: value}, "")


def test_domino_and_kimi_k3_are_refused_by_name():
    with pytest.raises(DFlashError, match="projector_type is 'domino'"):
        published("Huang2020--Qwen3-8B-Domino-b16")
    model = tiny_target()
    model.model_type = "kimi_k3"
    with pytest.raises(DFlashError, match="Kimi K3"):
        proposer_for(model, tiny_drafter())


@pytest.mark.parametrize(
    ("name", "block", "taps", "window", "causal", "rope"),
    [
        ("RedHatAI--Qwen3.8-27B-speculator.dspark", 9, range(3, 60, 8), 2048, True, "default"),
        ("RadixArk--Qwen3.8-27B-DSpark", 8, range(5, 62, 14), 4096, False, "yarn"),
        ("deepseek-ai--dspark_qwen3_4b_block7", 8, range(1, 34, 8), 4096, False, "default"),
        ("deepseek-ai--dspark_qwen3_8b_block7", 8, range(1, 34, 8), 4096, False, "default"),
    ],
)
def test_published_dspark_configs(name, block, taps, window, causal, rope):
    c = published(name)
    assert (c.kind, c.markov_rank, c.sample_from_anchor) == ("DSpark", 256, True)
    assert (c.block_size, c.target_layer_ids, c.rope.kind) == (block, tuple(taps), rope)
    assert (c.windows, c.causal) == ((window,) * 5, (causal,) * 5)
    assert (c.rope.dims, c.draft_vocab_size) == (c.head_dim, None)


@pytest.mark.parametrize(
    "path", sorted(CHECKPOINTS.glob("*/tensors.json")), ids=lambda p: p.parent.name
)
def test_a_published_config_gives_exactly_the_published_tensors(path):
    network, name = empty_network(published(path.parent.name)), path.parent.name
    if "MTP" in name:
        nn.quantize(network, bits=int(name[-4]), class_predicate=network.is_worth_packing)
    skipped = ("confidence_head.", "embed_tokens.", "lm_head.") if "dspark" in name.lower() else ()
    assert shapes_of(network) == {
        name: tensor["shape"]
        for name, tensor in json.loads(path.read_text()).items()
        if not name.startswith(skipped)
    }


def test_a_models_config_gives_exactly_the_tensors_of_qwens_own_head():
    listed = json.loads((CHECKPOINTS / "Qwen--Qwen3.8-27B" / "mtp-tensors.json").read_text())
    built = shapes_of(empty_network(published("mlx-community--Qwen3.8-27B-4bit")))
    assert built == {name.removeprefix("mtp."): tensor["shape"] for name, tensor in listed.items()}


def shapes_of(network):
    return {name: list(array.shape) for name, array in tree_flatten(network.parameters())}


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("markov_rank", 256),
        ("projector_type", "domino"),
        ("selected_prefix_len", 2),
        ("shift_label", True),
        ("target_streams_per_layer", 4),
        ("attention_mode", "mla"),
        ("draft_ffn_type", "moe"),
        ("hidden_act", "gelu"),
    ],
)
def test_a_key_that_is_not_implemented_is_refused_wherever_it_is(key, value):
    nested = DRAFTER | {"dflash_config": DRAFTER["dflash_config"] | {key: value}}
    for config in (DRAFTER | {key: value}, nested, speculators(DRAFTER | {key: value})):
        with pytest.raises(DFlashError, match=f"config.json: {key} is {value!r}"):
            parse_config(config, "config.json")


def test_those_keys_pass_where_they_change_nothing():
    harmless = {"markov_rank": 0, "attention_sink_bias": False, "target_streams_per_layer": 1}
    harmless |= {"projector_type": None, "selected_prefix_len": 0}
    assert parse_config(DRAFTER | harmless, "") == parse_config(DRAFTER, "")


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (DRAFTER | {"rope_parameters": {"rope_type": "dynamic", "rope_theta": 9}}, "rope_type"),
        (DRAFTER | {"rope_parameters": None}, "rope_theta"),
        (DRAFTER | {"partial_rotary_factor": 0.1}, "partial_rotary_factor .* even number"),
        (DRAFTER | {"partial_rotary_factor": 2}, "partial_rotary_factor must be"),
        (DRAFTER | {"is_causal": "false"}, "is_causal must be true or false"),
        (DRAFTER | {"dflash2_mlx_format": 2}, "from a later release"),
        (speculators(DRAFTER, speculators_model_type="eagle3"), "speculators_model_type"),
        (speculators(DRAFTER, aux_hidden_state_layer_ids=[0, 1]), "aux_hidden_state_layer_ids"),
    ],
)
def test_other_refusals(config, message):
    with pytest.raises(DFlashError, match=message):
        parse_config(config, "config.json")


def test_a_causal_speculators_drafter():
    assert parse_config(speculators(DRAFTER, sliding_window_non_causal=False), "").causal == (
        True,
        True,
    )


@pytest.mark.parametrize(
    "scaling",
    [
        None,
        {"type": "linear", "factor": 4.0},
        {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 4096},
        {"type": "yarn", "factor": 8, "original_max_position_embeddings": 99, "beta_fast": 4},
        {"rope_type": "llama3", "factor": 8.0, "original_max_position_embeddings": 256},
    ],
)
def test_rope_equals_mlx_lms(scaling):
    x = mx.random.normal((1, 2, 5, 64), key=mx.random.key(0))
    ours = parse_rope({"rope_theta": 1e5, "rope_scaling": scaling or {}}, 64)
    theirs = initialize_rope(64, 1e5, False, scaling, 8192)
    np.testing.assert_allclose(
        rope_layer(ours)(x, offset=300) * ours.attention_factor, theirs(x, offset=300), atol=1e-3
    )


def test_yarn_that_is_not_truncated_has_a_ramp_between_whole_pairs():
    """Its ramp runs from pair 7.47 to 17.1 here, and mlx-lm's from 7 to 18."""
    yarn = {"type": "yarn", "factor": 32, "original_max_position_embeddings": 2950}
    keys = {"rope_theta": 1e5, "rope_scaling": yarn | {"truncate": False}}
    x = mx.concatenate([mx.ones((1, 1, 1, 32)), mx.zeros((1, 1, 1, 32))], axis=-1)
    cos, sin = np.split(np.array(rope_layer(parse_rope(keys, 64))(x, offset=1)).ravel(), 2)
    slowed = np.arctan2(sin, cos) * 1e5 ** (np.arange(32) / 32)
    expected = np.interp(range(32), [7.465, 17.098], [1, 1 / 32])
    np.testing.assert_allclose(slowed, expected, atol=2e-3)
