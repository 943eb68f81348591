"""Every layout of an MTP head gives the same weights, or an error that names the cause."""

import json

import mlx.core as mx
import numpy as np
import pytest
from mlx.utils import tree_flatten

from dflash2_mlx import DFlashError, load, load_drafter
from tests.support import edit_json
from tests.support.heads import REFERENCE, as_qwens, beside, in_shards, tensors_in
from tests.support.tiny import save_head, save_target

TARGET, HEAD = REFERENCE / "target", tensors_in(REFERENCE / "head")
EXPERTS = "layers.0.mlp.switch_mlp."


def assert_weights(head, expected=HEAD):
    got = dict(tree_flatten(head.parameters()))
    assert got.keys() == expected.keys()
    for name, array in got.items():
        np.testing.assert_allclose(array, expected[name], atol=1e-6, err_msg=name)


def in_one_file(target, folder, tensors):
    return beside(target, folder, tensors | tensors_in(target), "model.safetensors")


@pytest.mark.parametrize("minus", [0, 1])
@pytest.mark.parametrize(
    ("layout", "prefix", "options"),
    [
        (beside, "mtp.", {}),
        (beside, "", {}),
        (beside, "mtp.", {"name": "mtp/weights.safetensors"}),
        (beside, "mtp.", {"name": "model-mtp.safetensors"}),
        (
            beside,
            "mtp.",
            {"name": "h.safetensors", "mlx_lm_extra_tensors": {"mtp_file": "h.safetensors"}},
        ),
        (in_shards, "mtp.", {}),
        (in_shards, "language_model.mtp.", {}),
        (in_one_file, "mtp.", {}),
    ],
)
def test_layouts(tmp_path, layout, prefix, options, minus):
    folder = layout(TARGET, tmp_path / "pack", as_qwens(HEAD, prefix, minus), **options)
    assert_weights(load_drafter(folder, None))


def test_a_file_alone_takes_its_targets_config():
    assert_weights(load(TARGET, REFERENCE / "original", draft_bits=None)[2])
    with pytest.raises(DFlashError, match=r"config\.json is missing"):
        load_drafter(REFERENCE / "original")


@pytest.mark.parametrize("minus", [0, 1])
def test_the_one_is_decided_for_the_whole_file(tmp_path, minus):
    """As in the real head: one gain is under a half, and one is high even without its one."""
    means = {"pre_fc_norm_embedding": 0.4, "norm": 2.3}
    means |= {f"layers.0.self_attn.{each}_norm": 1.75 for each in "qk"}
    gains = HEAD | {f"{n}.weight": mx.full(HEAD[f"{n}.weight"].shape, m) for n, m in means.items()}
    folder = beside(TARGET, tmp_path / "pack", as_qwens(gains, minus=minus))
    assert_weights(load_drafter(folder, None), gains)


def test_low_head_norms_alone_do_not_add_the_one(tmp_path):
    gains = {name: mx.ones_like(x) if "norm" in name else x for name, x in HEAD.items()}
    folder = beside(TARGET, tmp_path / "pack", as_qwens(gains, minus=0))
    assert_weights(load_drafter(folder, None), gains)


def test_a_sidecar_has_whole_gains_however_low_they_are(tmp_path):
    low = as_qwens(HEAD, prefix="")
    folder = beside(REFERENCE / "head", tmp_path / "low", low, "model.safetensors")
    assert_weights(load_drafter(folder, None), low)


def test_only_the_shard_with_the_head_is_downloaded(hub, tmp_path):
    hub.repositories["a/b"] = in_shards(TARGET, tmp_path / "pack", as_qwens(HEAD))
    assert_weights(load_drafter("a/b", None))
    assert hub.weights_downloaded == ["a/b/model-00002-of-00002.safetensors"]


def test_a_conversion_that_dropped_the_head_is_refused_by_its_index(hub, tmp_path):
    hub.repositories["a/b"] = in_shards(TARGET, tmp_path / "pack", {})
    for name in ("a/b", TARGET):
        with pytest.raises(DFlashError, match=r"has no MTP head.*--draft-model mtp"):
            load_drafter(name)
    assert hub.weights_downloaded == []


def test_a_pack_that_is_quantized_in_part(tmp_path):
    name = "layers.0.mlp.up_proj"
    parts = zip(
        ("weight", "scales", "biases"), mx.quantize(HEAD[f"{name}.weight"], 32, 8), strict=True
    )
    tensors = HEAD | {f"{name}.{part}": array for part, array in parts}
    assert_weights(load_drafter(beside(TARGET, tmp_path / "p", as_qwens(tensors)), None), tensors)


@pytest.mark.parametrize("layout", ["joined", "each"])
def test_experts(tmp_path, layout):
    target = save_target(tmp_path / "target", "qwen3_5_moe", mtp_num_hidden_layers=1)
    ours = tensors_in(save_head(tmp_path / "head", "qwen3_5_moe"))
    stacks = {each: ours[f"{EXPERTS}{each}_proj.weight"] for each in ("gate", "up", "down")}
    if layout == "joined":
        gate_up = mx.concatenate([stacks["gate"], stacks["up"]], axis=1)
        experts = {"gate_up_proj": gate_up, "down_proj": stacks["down"]}
    else:
        experts = {f"{n}.{k}_proj.weight": x[n] for k, x in stacks.items() for n in (3, 1, 0, 2)}
    theirs = {name: x for name, x in ours.items() if not name.startswith(EXPERTS)}
    theirs |= {f"layers.0.mlp.experts.{name}": x for name, x in experts.items()}
    folder = in_shards(target, tmp_path / "pack", as_qwens(theirs))
    assert_weights(load_drafter(folder, None), ours)
    mlp = load_drafter(folder, 4).layers[0].mlp
    assert "scales" in mlp.switch_mlp.up_proj and "scales" not in mlp.gate


def test_what_a_pack_says_of_its_wiring_is_honoured_or_refused(tmp_path):
    folder = beside(TARGET, tmp_path / "pack", as_qwens(HEAD))
    runtime = folder / "mtplx_runtime.json"
    assert load_drafter(folder).config.reads_normed
    runtime.write_text(json.dumps({"mtp_contract": {"base_hidden_variant": "pre_norm"}}))
    assert not load_drafter(folder).config.reads_normed
    runtime.write_text(json.dumps({"mtp_contract": {"concat_order": "hidden_embedding"}}))
    with pytest.raises(DFlashError, match="concat_order is 'hidden_embedding'"):
        load_drafter(folder)


@pytest.mark.parametrize(
    "change", [{"mtp_num_hidden_layers": 2}, {"mtp_use_dedicated_embeddings": True}]
)
def test_other_heads_are_refused(tmp_path, change):
    path = save_head(tmp_path / "head") / "config.json"
    edit_json(path, text_config=json.loads(path.read_text())["text_config"] | change)
    with pytest.raises(DFlashError, match=f"{min(change)} is"):
        load_drafter(path.parent)


@pytest.mark.parametrize("name", ["../x.safetensors", "/x.safetensors", "a/../../x", 3])
def test_a_pack_cannot_name_a_file_elsewhere(tmp_path, name):
    folder = beside(TARGET, tmp_path / "pack", HEAD, mlx_lm_extra_tensors={"mtp_file": name})
    with pytest.raises(DFlashError, match="mtp_file must name a file in that folder"):
        load_drafter(folder)


def test_a_head_is_no_model_and_fits_no_other(target_folder):
    with pytest.raises(DFlashError, match="describes a drafter"):
        load(REFERENCE / "head")
    with pytest.raises(DFlashError, match="vocabulary: the drafter expects 128"):
        load(target_folder, REFERENCE / "head")


def test_a_packs_runtime_file_adds_to_the_wiring_in_its_config(tmp_path):
    contract = {"base_hidden_variant": "pre_norm"}
    folder = beside(TARGET, tmp_path / "pack", as_qwens(HEAD), mtplx_mtp_contract=contract)
    (folder / "mtplx_runtime.json").write_text(json.dumps({"hidden_variant": "post_norm"}))
    assert not load_drafter(folder).config.reads_normed
