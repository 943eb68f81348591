import json
import re
import signal
import subprocess
import sys
from itertools import count
from pathlib import Path

import mlx.core as mx
import pytest
from huggingface_hub import metadata_load
from mlx.utils import tree_flatten

from dflash2_mlx import load_drafter
from dflash2_mlx.tools import quantize_drafter
from tests.support import DATA, SMALL_DRAFTER, layouts
from tests.support.drafting import hidden_rows
from tests.support.heads import REFERENCE, as_qwens, in_shards, tensors_in
from tests.support.soak import SOAK
from tests.support.tiny import as_dflash1, save_drafter, save_head


@pytest.fixture
def output(tmp_path):
    (tmp_path / "out").mkdir()
    return tmp_path / "out" / "4 bits"


@pytest.fixture
def quantize(dflash2, drafter_folder, output):
    return lambda *flags: dflash2(
        "quantize", "--hf-path", drafter_folder, "--mlx-path", output, *flags
    )


def contents(folder):
    return {str(p.relative_to(folder)): p.is_file() and p.read_bytes() for p in folder.rglob("*")}


def hidden_of(drafter):
    block, features = (mx.sin(mx.arange(4 * width)).reshape(4, width) for width in (64, 192))
    return hidden_rows(drafter, block, features)


@pytest.mark.parametrize(
    ("flags", "packing"),
    [
        ([], {"bits": 4, "group_size": 64, "mode": "affine"}),
        (
            ["-q", "--q-bits", 6, "--q-group-size", 32],
            {"bits": 6, "group_size": 32, "mode": "affine"},
        ),
        (["--q-mode", "mxfp4"], {"bits": 4, "group_size": 32, "mode": "mxfp4"}),
        (["--q-mode", "nvfp4"], {"bits": 4, "group_size": 16, "mode": "nvfp4"}),
        (["--q-mode", "mxfp8"], {"bits": 8, "group_size": 32, "mode": "mxfp8"}),
    ],
)
def test_the_output_follows_mlxs_convention(quantize, drafter_folder, output, flags, packing):
    code, out, _ = quantize(*flags)
    assert code == 0
    (config, tensors), (_, source) = layouts.read(output), layouts.read(drafter_folder)
    assert config["quantization"] == config["quantization_config"] == packing
    errors = {}
    for name, weight in source.items():
        if weight.ndim == 2 and name.endswith(".weight"):
            packed, module = mx.quantize(weight, **packing), name.removesuffix(".weight")
            assert mx.array_equal(tensors[name], packed[0])
            assert mx.array_equal(tensors[f"{module}.scales"], packed[1])
            source[name] = mx.dequantize(*packed, **packing).astype(mx.float32)
            errors[module] = (mx.linalg.norm(source[name] - weight) / mx.linalg.norm(weight)).item()
        else:
            assert mx.array_equal(tensors[name], weight)
    worst = max(errors, key=errors.get)
    assert f"Worst layer error: {errors[worst]:.1%} in {worst}\n" in out
    assert re.search(r"Size: 0\.6 MB before, 0\.[23] MB after", out)

    drafter = load_drafter(output, bits=None)
    assert mx.array_equal(drafter.fc.weight, tensors["fc.weight"])
    unpacked = load_drafter(layouts.write(drafter_folder, config, source), bits=None)
    assert mx.allclose(hidden_of(drafter), hidden_of(unpacked), atol=1e-2)


def test_other_dialects_keep_their_meaning(dflash2, tmp_path):
    drafter = layouts.read(save_drafter(tmp_path / "z-lab", **as_dflash1(attention_bias=True)))
    sources = [
        layouts.write(tmp_path / "meta", *layouts.meta(*drafter)),
        layouts.write(tmp_path / "speculators", layouts.speculators(drafter[0]), drafter[1]),
        layouts.write_gguf(tmp_path / "one.gguf", *drafter),
    ]
    for source in sources:
        output = tmp_path / f"{source.stem}-4bit"
        assert dflash2("quantize", "--hf-path", source, "--mlx-path", output)[0] == 0
        got, expected = load_drafter(output, bits=None), load_drafter(source, bits=4)
        assert got.config == expected.config
        assert mx.array_equal(hidden_of(got), hidden_of(expected))


def test_the_card_names_source_and_licence(dflash2, hub, drafter_folder, output):
    (drafter_folder / "README.md").write_text("---\nlicense: apache-2.0\n---\n# Drafter\n")
    (drafter_folder / "LICENSE").write_text("The terms.")
    hub.repositories = {"a/drafter": drafter_folder}
    dflash2("quantize", "--hf-path", "a/drafter", "--mlx-path", output)
    card = metadata_load(output / "README.md")
    assert (card["base_model"], card["license"]) == ("a/drafter", "apache-2.0")
    assert (output / "LICENSE").read_text() == "The terms."


def test_a_zero_tensor_and_a_ragged_layer_in_the_report(dflash2, tmp_path, output):
    config, tensors = layouts.read(save_drafter(tmp_path / "odd", intermediate_size=80))
    layouts.write(tmp_path / "odd", config, tensors | {"fc.weight": 0 * tensors["fc.weight"]})
    _, out, _ = dflash2("quantize", "--hf-path", tmp_path / "odd", "--mlx-path", output)
    assert re.search(r"error: \d+\.\d% in (layers|candidate)", out)
    assert "layers.0.mlp.down_proj" in out.splitlines()[-1]
    assert "does not state one" in (output / "README.md").read_text()
    assert str(tmp_path) not in (output / "README.md").read_text()


def test_nothing_is_overwritten_without_force(quantize, output):
    quantize()
    before = contents(output.parent)
    code, _, err = quantize("--q-bits", 8)
    assert (code, contents(output.parent)) == (1, before)
    assert "--force" in err
    assert quantize("--q-bits", 8, "--force")[0] == 0
    assert contents(output.parent).keys() == before.keys()
    assert load_drafter(output, bits=None).fc.bits == 8

    (output / "notes.txt").write_text("mine")
    assert quantize("--force")[0] == 0
    assert (output / "notes.txt").read_text() == "mine"
    (output / "shard.safetensors").touch()
    assert "holds other weights" in quantize("--force")[2]


@pytest.mark.parametrize("failing", range(6))
def test_a_failure_while_replacing_puts_the_old_files_back(quantize, output, monkeypatch, failing):
    quantize()
    before, real, calls = contents(output.parent), Path.rename, count()

    def rename(*paths):
        if next(calls) == failing:
            raise KeyboardInterrupt
        return real(*paths)

    monkeypatch.setattr(Path, "rename", rename)
    assert quantize("--force", "--q-bits", 8)[0] == 130
    assert contents(output.parent) == before


def test_the_source_is_never_overwritten(dflash2, drafter_folder, tmp_path):
    (tmp_path / "link").symlink_to(drafter_folder)
    (tmp_path / "links").mkdir()
    for file in drafter_folder.iterdir():
        (tmp_path / "links" / file.name).symlink_to(file)
    before = contents(drafter_folder)
    for source, destination in [
        (drafter_folder, drafter_folder),
        (drafter_folder, tmp_path),
        (drafter_folder, tmp_path / "link"),
        (tmp_path / "links", drafter_folder),
    ]:
        code, _, err = dflash2(
            "quantize", "--hf-path", source, "--mlx-path", destination, "--force"
        )
        assert (code, contents(drafter_folder)) == (1, before)
        assert "source" in err


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interruption_leaves_the_earlier_output(quantize, output, monkeypatch, number):
    quantize()
    before = contents(output.parent)
    monkeypatch.setattr(quantize_drafter, "model_card", lambda *_: signal.raise_signal(number))
    assert quantize("--force", "--q-bits", 8)[0] == 130
    assert contents(output.parent) == before


def test_a_full_disk_leaves_nothing(drafter_folder, output):
    # A limit on the size of files fails a write as a full disk does.
    script = (
        "import resource; from dflash2_mlx.cli.main import main;"
        "resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000)); raise SystemExit(main())"
    )
    flags = ["quantize", "--hf-path", drafter_folder, "--mlx-path", output / "a" / "b"]
    result = subprocess.run(
        [sys.executable, "-B", "-c", script, *flags], capture_output=True, text=True
    )
    assert (result.returncode, contents(output.parent)) == (1, {})
    assert not output.exists()
    assert "nothing was changed" in result.stderr
    assert "Traceback" not in result.stderr


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--q-bits", 7], "takes --q-bits in [2, 3, 4, 5, 6, 8]"),
        (["--q-mode", "mxfp4", "--q-group-size", 64], "--q-group-size in [32]"),
        (["--max-tokens", 9], "needs --model"),
        (["--model", DATA / "checkpoints" / "mlx-community--Qwen3.8-27B-4bit"], "does not fit"),
    ],
)
def test_refusals(quantize, output, flags, message):
    code, _, err = quantize(*flags)
    assert (code, output.exists()) == (1, False)
    assert message in err


def test_acceptance_is_measured_on_a_target(quantize, target_folder, monkeypatch):
    if not SOAK:
        monkeypatch.setattr("dflash2_mlx.cli.quantize.bundled_texts", lambda: {"a": ["One", "Two"]})
    code, out, _ = quantize("--model", target_folder, "-m", 3)
    assert code == 0
    assert re.search(r"Acceptance length: 1\.\d\d before, 1\.\d\d after", out)


def test_the_small_drafter_keeps_its_acceptance(dflash2, output, replay, trained_cycles):
    dflash2("quantize", "--hf-path", SMALL_DRAFTER, "--mlx-path", output)
    assert sum(trained_cycles) / sum(replay.cycles(load_drafter(output))) >= 0.95


def test_format_1_still_opens():
    folder = DATA / "formats" / "quantized-drafter-1"
    assert json.loads((folder / "config.json").read_text())["dflash2_mlx_format"] == 1
    recorded = mx.array(json.loads((folder / "hidden.json").read_text()))
    assert mx.allclose(hidden_of(load_drafter(folder, bits=None)), recorded, atol=1e-2)


@pytest.mark.parametrize("kind", ["sidecar", "shards", "experts", "deepspec", "speculators"])
def test_the_other_kinds(dflash2, tmp_path, output, kind):
    if kind == "shards":
        head = as_qwens(tensors_in(REFERENCE / "head"))
        source = in_shards(REFERENCE / "target", tmp_path / "model", head)
    elif kind == "experts":
        source = save_head(tmp_path / "head", "qwen3_5_moe")
    else:
        source = REFERENCE / "head" if kind == "sidecar" else DATA / "dspark" / kind
    flags = ["--q-bits", 8, "--q-group-size", 32]
    code, _, err = dflash2("quantize", "--hf-path", source, "--mlx-path", output, *flags)
    assert code == 0, err
    before, after = load_drafter(source, None), load_drafter(output)  # a CPU unpacks it
    assert after.config == before.config
    assert before.config.kind in (output / "README.md").read_text()
    stored = layouts.read(output)[1]
    assert "fc.scales" in stored and not [n for n in stored if "embed_tokens" in n or "mtp" in n]
    if not mx.metal.is_available():
        got, expected = (dict(tree_flatten(each.parameters())) for each in (after, before))
        assert all(
            mx.allclose(got[n], x, atol=0.02 * abs(x).max().item()) for n, x in expected.items()
        )
