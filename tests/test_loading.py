"""Loading a pair, and refusing one before its weights move."""

import json
import math
from codecs import BOM_UTF8

import mlx.core as mx
import pytest

from dflash2_mlx import DFlashError, generate, load, load_drafter
from dflash2_mlx.loading import load as loading
from dflash2_mlx.system.hub import Repository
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
    with pytest.raises(DFlashError, match=r"a--chat/.*/config\.json: this is not a DFlash"):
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


def upload_anew(folder):
    weights = {name: 2 * each for name, each in mx.load(str(folder / "model.safetensors")).items()}
    mx.eval(weights)
    mx.save_safetensors(str(folder / "model.safetensors"), weights)


@pytest.mark.parametrize("is_down", [False, True])
def test_what_is_whole_on_disk_loads_after_a_stopped_download_of_a_newer_upload(
    hub, dflash2, target_folder, drafter_folder, is_down
):
    hub.repositories = {"a/target": target_folder, "a/drafter": drafter_folder}
    words = ["generate", "--model", "a/target", "--draft-model", "a/drafter", "-p", "hi", "-m", 4]
    first = dflash2(*words)
    for name, folder in hub.repositories.items():
        upload_anew(folder)
        Repository(name).file("config.json")
    hub.is_down = is_down
    hub.requests.clear()
    code, out, err = dflash2(*words)
    assert (code, out, hub.requests) == (0, first[1], [])
    assert "`hf download a/target` gets the latest" in " ".join(err.split())


def test_a_newer_upload_is_used_only_once_the_user_has_fetched_it(hub, target_folder):
    hub.repositories = {"a/target": target_folder}

    def weight():
        return load("a/target", False)[0].layers[0].mlp.up_proj.weight[0, 0].item()

    first = weight()
    upload_anew(target_folder)
    assert weight() == first
    Repository("a/target").download(["*"])
    assert weight() == 2 * first


@pytest.mark.parametrize("lacking", ["model.safetensors", "tokenizer.json", "chat_template.jinja"])
def test_a_stopped_first_download_is_resumed(hub, target_folder, lacking):
    hub.repositories, hub.withheld = {"a/target": target_folder}, {f"a/target/{lacking}"}
    with pytest.raises(DFlashError):
        load("a/target", False)
    hub.withheld = set()
    load("a/target", False)
    assert f"a/target/{lacking}" in hub.downloaded


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("gguf/m-Q4.gguf", "is in GGUF format"),
        ("gguf", "is in GGUF format"),
        ("a/m-GGUF", "is in GGUF format"),
        ("a/m-GGUF/m-Q4.gguf", "is in GGUF format"),
        ("store/blobs/sha256-00", "belongs to Ollama"),
        ("store", "belongs to Ollama"),
        ("qwen3.8:27b", "is an Ollama tag"),
        ("hf.co/a/m-GGUF:Q4_K_M", "is an Ollama tag"),
        ("https://huggingface.co/a/m/tree/main", "Give the hub id alone: a/m"),
    ],
)
def test_another_programs_model_is_named_as_such(hub, monkeypatch, tmp_path, name, message):
    monkeypatch.chdir(tmp_path)
    for path in ("gguf/m-Q4.gguf", "store/blobs/sha256-00", "store/manifests/latest"):
        (tmp_path / path).parent.mkdir(parents=True)
        (tmp_path / path).write_bytes(b"GGUF")
    hub.repositories = {"a/m-GGUF": tmp_path / "gguf"}
    with pytest.raises(DFlashError, match=message):
        load(name)
    assert hub.weights_downloaded == []


def test_files_with_a_byte_order_mark_load_as_clean_ones(target_folder):
    def opened():
        tokenizer = load(target_folder, False)[1]
        prompt = tokenizer.apply_chat_template([{"role": "user", "content": "hi"}])
        return prompt, tokenizer.eos_token_ids

    (target_folder / "generation_config.json").write_text('{"eos_token_id": [7, 8]}')
    clean = opened()
    for path in [*target_folder.glob("*.json"), template := target_folder / "chat_template.jinja"]:
        path.write_bytes(BOM_UTF8 + path.read_bytes())
    assert opened() == clean
    config = target_folder / "tokenizer_config.json"
    config.write_text(
        json.dumps(json.loads(config.read_bytes()) | {"chat_template": template.read_text("utf-8")})
    )
    template.unlink()
    assert opened() == clean


def test_a_folder_with_brackets_in_its_name(target_folder):
    load(target_folder.rename(target_folder.with_name("model [4bit]")), False)


@pytest.mark.parametrize(
    ("changes", "key"),
    [
        ({"rope_theta": "1000000"}, "rope_theta"),
        ({"rope_theta": math.nan}, "rope_theta"),
        ({"rope_theta": 0}, "rope_theta"),
        ({"rms_norm_eps": math.nan}, "rms_norm_eps"),
        ({"hidden_size": "64"}, "hidden_size"),
        ({"rope_scaling": {"type": "linear", "factor": "2"}}, "rope_scaling.factor"),
        ({"text_config": {"rope_parameters": {"rope_theta": "1e7"}}}, "text_config.rope_par.*"),
    ],
)
def test_a_bad_value_is_named_before_the_weights_are_downloaded(hub, tmp_path, changes, key):
    hub.repositories = {"a/target": (folder := save_target(tmp_path / "target"))}
    edit_json(folder / "config.json", **changes)
    with pytest.raises(DFlashError, match=rf"config\.json: {key} must be"):
        load("a/target")
    assert hub.weights_downloaded == []


def test_weights_are_cast_on_the_cpu_which_reads_them(monkeypatch, target_folder):
    streams, astype = set(), mx.array.astype

    def watched(array, dtype, stream=None):
        streams.add(str(stream))
        return astype(array, dtype, stream)

    monkeypatch.setattr(mx.array, "astype", watched)
    load(target_folder, False, dtype="float16")
    assert streams == {str(mx.cpu)}
