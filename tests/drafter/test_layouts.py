"""The small drafter, rewritten in each published layout."""

import json

import mlx.core as mx
import pytest
from mlx.utils import tree_flatten

from dflash2_mlx import DFlashError, load_drafter
from dflash2_mlx.drafter.formats.source import DrafterSource
from tests.support import SMALL_DRAFTER, layouts
from tests.support.layouts import quantized, write
from tests.support.soak import sized
from tests.support.tiny import as_dflash1, save_drafter

PROMPTS = sized(1, soak=2)
DECLARED = {"quantization": {"group_size": 64, "bits": 4, "mode": "affine"}}


def from_windows(folder, config, tensors):
    path = write(folder, config, tensors) / "config.json"
    path.write_bytes(path.read_text().replace("\n", "\r\n").encode("utf-8-sig"))
    return folder


def with_the_targets_tensors(folder, config, tensors):
    copies = dict.fromkeys(["embed_tokens.weight", "lm_head.weight", "d2t", "t2d"], mx.zeros(2))
    return write(folder, layouts.speculators(config), tensors | copies)


def as_gguf(kind):
    return lambda folder, *drafter: layouts.write_gguf(folder.with_suffix(".gguf"), *drafter, kind)


LOSSLESS = {
    "older keys": lambda f, c, t: write(f, layouts.older_keys(c), t),
    "speculators": with_the_targets_tensors,
    "shards": lambda f, c, t: write(f, c, t, shards=3),
    "shards with an index": lambda f, c, t: write(f, c, t, shards=3, index=True),
    "byte-order mark and CRLF": from_windows,
    "GGUF in BF16": as_gguf("BF16"),
}
QUANTIZED = {
    "all 4 bits": lambda f, c, t: write(
        f, c | DECLARED, quantized(t, codebook_bits=4, suffix=".weight")
    ),
    "plain codebooks": lambda f, c, t: write(f, c | DECLARED, quantized(t)),
    "plain codebooks as .weight": lambda f, c, t: write(
        f, c | DECLARED, quantized(t, suffix=".weight")
    ),
    "undeclared, 8-bit codebooks": lambda f, c, t: write(
        f, c, quantized(t, codebook_bits=8, suffix=".weight")
    ),
    "mixed widths": lambda f, c, t: write(
        f, c, quantized(t, lambda name: [None, 4, 6, 8][len(name) % 4])
    ),
    "GGUF in Q8_0": as_gguf("Q8_0"),
    "GGUF in Q4_0": as_gguf("Q4_0"),
}


@pytest.mark.parametrize("layout", LOSSLESS)
def test_a_lossless_layout_drafts_the_same(layout, tmp_path, replay, trained_cycles):
    drafter = load_drafter(LOSSLESS[layout](tmp_path / "a b", *layouts.read(SMALL_DRAFTER)))
    assert replay.cycles(drafter, PROMPTS) == trained_cycles[:PROMPTS]


@pytest.mark.parametrize("layout", QUANTIZED)
def test_a_quantized_layout_drafts_nearly_as_well(layout, tmp_path, replay, trained_cycles):
    drafter = load_drafter(QUANTIZED[layout](tmp_path / "a b", *layouts.read(SMALL_DRAFTER)))
    assert sum(trained_cycles[:PROMPTS]) / sum(replay.cycles(drafter, PROMPTS)) >= 0.9


def assert_same_drafter(got, expected):
    for name in ("windows", "causal", "target_layer_ids", "block_size", "mask_token_id", "rope"):
        assert getattr(got.config, name) == getattr(expected.config, name)
    pairs = zip(tree_flatten(got.parameters()), tree_flatten(expected.parameters()), strict=True)
    assert all(a[0] == b[0] and mx.allclose(a[1], b[1], rtol=0.01) for a, b in pairs)


def test_dflash1_in_metas_form_and_as_gguf(tmp_path):
    original = save_drafter(tmp_path / "z-lab", **as_dflash1())
    drafter = layouts.read(original)
    for path in (
        write(tmp_path / "meta", *layouts.meta(*drafter)),
        layouts.write_gguf(tmp_path / "one.gguf", *drafter),
    ):
        assert_same_drafter(load_drafter(path, bits=None), load_drafter(original, bits=None))


@pytest.mark.parametrize(
    ("name", "files"),
    [
        ("a/b", ["model.safetensors"]),
        ("a/b/dflash", [f"dflash/model-0000{n}-of-00002.safetensors" for n in (1, 2)]),
        ("a/b/indexed/", [f"indexed/model-0000{n}-of-00002.safetensors" for n in (1, 2)]),
        ("a/b/gguf", ["gguf/x-Q8_0.gguf"]),
        ("a/b/gguf/x-BF16.gguf", ["gguf/x-BF16.gguf"]),
    ],
)
@pytest.mark.parametrize("revision", ["", "@refs/pr/1"])
def test_only_the_needed_files_are_downloaded(hub, drafter_folder, name, files, revision):
    drafter = layouts.read(drafter_folder)
    write(drafter_folder / "dflash", *drafter, shards=2)
    write(drafter_folder / "dflash" / "deeper", *drafter)
    write(drafter_folder / "indexed", *drafter, shards=2, index=True)
    (drafter_folder / "indexed" / "optimizer.safetensors").touch()
    (drafter_folder / "gguf").mkdir()
    for kind in ("BF16", "Q4_0", "Q8_0"):
        layouts.write_gguf(drafter_folder / "gguf" / f"x-{kind}.gguf", *drafter, kind)
    hub.repositories = {f"a/b{revision}": drafter_folder}
    assert load_drafter(name + revision).config.target_layer_ids == (0, 2, 3)
    assert hub.weights_downloaded == [f"a/b/{file}" for file in files]


@pytest.mark.parametrize("index", [False, True])
def test_a_missing_shard_is_named(drafter_folder, tmp_path, index):
    folder = write(tmp_path / "sharded", *layouts.read(drafter_folder), shards=3, index=index)
    (folder / "model-00002-of-00003.safetensors").unlink()
    with pytest.raises(DFlashError, match=r"model-00002-of-00003\.safetensors is missing"):
        load_drafter(folder)


def test_an_index_cannot_point_outside_its_folder(drafter_folder):
    (drafter_folder / "model.safetensors").unlink()
    index = {"weight_map": {"fc.weight": "../other.safetensors"}}
    (drafter_folder / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(DFlashError, match="must name files beside it"):
        load_drafter(drafter_folder)


@pytest.mark.parametrize("layout", ["older keys", "shards", "shards with an index", "GGUF in BF16"])
def test_offline_from_the_hubs_cache(drafter_folder, tmp_path, monkeypatch, layout):
    cached, commit = tmp_path / "cache" / "models--a--b", "0" * 40
    snapshot = cached / "snapshots" / commit
    snapshot.mkdir(parents=True)
    (cached / "refs").mkdir()
    (cached / "refs" / "main").write_text(commit)
    LOSSLESS[layout](
        snapshot / "x" if "GGUF" in layout else snapshot, *layouts.read(drafter_folder)
    )
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert_same_drafter(load_drafter("a/b", bits=None), load_drafter(drafter_folder, bits=None))
    with pytest.raises(DFlashError, match="HF_HUB_OFFLINE"):
        DrafterSource("a/uncached")
