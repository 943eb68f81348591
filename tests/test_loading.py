"""Loading a pair, and refusing one before its weights move."""

import mlx.core as mx
import pytest

from dflash2_mlx import DFlashError, generate, load, load_drafter
from dflash2_mlx.loading import load as loading
from tests.support import CHECKPOINTS, SMALL_DRAFTER, edit_json
from tests.support.hub import BROKEN, GATED
from tests.support.soak import SOAK
from tests.support.tiny import save_drafter, save_target, tiny_target, tiny_tokenizer

LFS_POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 3848817896\n"


def test_a_pair_from_the_hub(hub, target_folder, drafter_folder):
    (drafter_folder / "dflash.py").write_text("raise SystemExit")
    hub.repositories = {"a/target@v2": target_folder, "a/drafter": drafter_folder}
    model, tokenizer, drafter = load("a/target", "a/drafter", draft_bits=8, revision="v2")
    assert drafter.fc.bits == 8
    assert "a/drafter/dflash.py" not in hub.downloaded
    plain = generate(model, tokenizer, "hi", max_tokens=9)
    assert generate(model, tokenizer, "hi", max_tokens=9, draft_model=drafter) == plain


def test_dtype_spares_what_the_model_must_keep(target_folder, drafter_folder):
    model, _, drafter = load(target_folder, drafter_folder, dtype="float16")
    mixer = model.layers[0].linear_attn
    assert (mixer.out_proj.weight.dtype, mixer.A_log.dtype) == (mx.float16, mx.float32)
    assert drafter.dtype == mx.bfloat16
    with pytest.raises(DFlashError, match="dtype must be one of"):
        load(target_folder, dtype="int8")


@pytest.mark.parametrize(("metal", "dtype"), [(False, mx.float32), (True, mx.bfloat16)], ids=str)
def test_a_small_model_is_widened_on_a_cpu_alone(request, tmp_path, monkeypatch, metal, dtype):
    if SOAK:
        folder = request.getfixturevalue("small_target_folder")
    else:
        folder = save_target(tmp_path / "target")
        weights = mx.load(str(folder / "model.safetensors"))
        mx.eval(halved := {name: each.astype(mx.bfloat16) for name, each in weights.items()})
        mx.save_safetensors(str(folder / "model.safetensors"), halved)
    monkeypatch.setattr(loading, "on_metal", lambda: metal)
    assert load(folder)[0].model.norm.weight.dtype == dtype


def test_every_mismatch_is_named_before_any_weights_are_downloaded(hub, target_folder):
    hub.repositories = {
        "a/target": target_folder,
        "a/drafter": CHECKPOINTS / "z-lab--Qwen3.8-27B-DFlash2",
    }
    with pytest.raises(DFlashError) as raised:
        load("a/target", "a/drafter")
    assert str(raised.value).splitlines()[:-1] == [
        "a/drafter does not fit a/target:",
        "  hidden size: the drafter expects 5120, the model has 64",
        "  vocabulary: the drafter expects 248320, the model has 260",
        "  number of target layers: the drafter expects 64, the model has 4",
        "  layer ids: the drafter reads [5, 19, 33, 47, 61], the model has 4 layers (0 to 3)",
    ]
    assert set(hub.downloaded) == {"a/target/config.json", "a/drafter/config.json"}


def test_qwen38s_real_configs_fit_each_other_and_not_the_small_drafter():
    target = CHECKPOINTS / "mlx-community--Qwen3.8-27B-4bit"
    with pytest.raises(DFlashError, match=r"27B-4bit/model\.safetensors is missing"):
        load(target, CHECKPOINTS / "z-lab--Qwen3.8-27B-DFlash2")
    with pytest.raises(DFlashError, match="expects 576, the model has 5120"):
        load(target, SMALL_DRAFTER)


def test_a_mismatch_with_a_model_that_is_already_loaded(tmp_path):
    drafter = load_drafter(save_drafter(tmp_path / "drafter", target_layer_ids=[1, 4]))
    with pytest.raises(DFlashError, match=r"reads \[1, 4\], the model has 4 layers"):
        generate(tiny_target(), tiny_tokenizer(), [1], draft_model=drafter)


def test_swapped_roles(hub, target_folder, drafter_folder):
    hub.repositories = {"a/chat": target_folder}
    with pytest.raises(DFlashError, match=r"a/chat/config\.json: this is not a DFlash"):
        load("a/chat", "a/chat")
    with pytest.raises(DFlashError, match="describes a drafter"):
        load(drafter_folder, "a/chat")
    assert hub.weights_downloaded == []


@pytest.mark.parametrize("damaged", ["target", "drafter"])
@pytest.mark.parametrize(
    ("file", "damage", "message"),
    [
        ("model.safetensors", lambda p: p.unlink(), "is missing"),
        ("model.safetensors", lambda p: p.write_bytes(p.read_bytes()[:-1]), "is cut off"),
        ("model.safetensors", lambda p: p.write_bytes(b""), "is cut off"),
        ("model.safetensors", lambda p: p.write_text(LFS_POINTER), "is a Git LFS pointer"),
        ("config.json", lambda p: p.unlink(), "is missing"),
        ("config.json", lambda p: p.write_text(p.read_text()[:50]), "is not valid JSON"),
        ("config.json", lambda p: p.write_text("[]"), "must hold a JSON object"),
    ],
)
def test_a_damaged_folder_is_named_before_the_other_half_is_downloaded(
    hub, target_folder, drafter_folder, damaged, file, damage, message
):
    hub.repositories = {"a/target": target_folder, "a/drafter": drafter_folder}
    folder = hub.repositories[f"a/{damaged}"]
    damage(folder / file)
    with pytest.raises(DFlashError, match=f"{folder / file} {message}"):
        load(*((folder, "a/drafter") if damaged == "target" else ("a/target", folder)))
    assert hub.weights_downloaded == []


def test_a_missing_shard_is_named(target_folder):
    (target_folder / "model.safetensors").rename(target_folder / "model-00001-of-00002.safetensors")
    with pytest.raises(DFlashError, match=r"model-00002-of-00002\.safetensors is missing"):
        load(target_folder)


def test_an_unknown_architecture_is_refused_before_its_download(hub, target_folder):
    edit_json(target_folder / "config.json", model_type="novel")
    hub.repositories = {"a/target": target_folder}
    with pytest.raises(DFlashError, match="novel not supported"):
        load("a/target")
    assert hub.weights_downloaded == []


def test_a_checkpoints_code_does_not_run_unasked(target_folder):
    marker = target_folder / "ran"
    (target_folder / "custom.py").write_text(f"open({str(marker)!r}, 'w')")
    edit_json(target_folder / "config.json", model_file="custom.py")
    with pytest.raises(DFlashError, match="trust_remote_code"):
        load(target_folder)
    assert not marker.exists()


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        (GATED, "a/b is gated"),
        ((404, "RepoNotFound"), "a/b is neither a folder here nor a repository"),
        (BROKEN, "the hub did not deliver config.json"),
        (None, "Downloading config.json from a/b failed"),
    ],
)
def test_the_hubs_errors_take_one_line(hub, drafter_folder, kind, message):
    hub.repositories = {"a/b": kind or drafter_folder}
    hub.withheld = {"a/b/config.json"}
    with pytest.raises(DFlashError, match=message) as raised:
        load_drafter("a/b")
    assert "\n" not in str(raised.value)


def test_paths_that_are_no_folder(drafter_folder):
    with pytest.raises(DFlashError, match="does not exist"):
        load_drafter(str(drafter_folder / "nowhere"))
    with pytest.raises(DFlashError, match="is a file"):
        load_drafter(drafter_folder / "config.json")
