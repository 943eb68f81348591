"""Finding the drafter from the model alone."""

import shutil

import pytest
from huggingface_hub.errors import GatedRepoError

from dflash2_mlx import load
from dflash2_mlx.loading import pairing
from dflash2_mlx.loading.pairing import KnownPair, find_drafter, pair_by_name
from dflash2_mlx.loading.target_files import TargetFiles
from tests.support import CHECKPOINTS, edit_json
from tests.support.tiny import save_drafter

QWEN38 = CHECKPOINTS / "mlx-community--Qwen3.8-27B-4bit"


@pytest.fixture
def chosen(hub):
    hub.repositories = {"incoai/Qwen3.8-27B-DFlash2": CHECKPOINTS / "z-lab--Qwen3.8-27B-DFlash2"}

    def find(name):
        files, said = TargetFiles(name), []
        source = find_drafter(files.repository, files.config, said.append)
        assert len(said) == (source is not None)
        return said[0] if said else None

    return find


@pytest.mark.parametrize(
    ("name", "target"),
    [
        ("mlx-community/Qwen3.8-27B-8bit", "Qwen3.8-27B"),
        ("someone/qwen3_8-27b-MLX-mxfp4", "Qwen3.8-27B"),
        ("mlx-community/Qwen3.6-27B-4bit", "Qwen3.6-27B"),
        ("mlx-community/Meta-Llama-3.1-8B-Instruct-4bit", "Llama-3.1-8B-Instruct"),
        ("mlx-community/gpt-oss-120b-MXFP4-Q8", "gpt-oss-120b"),
        ("mlx-community/Qwen3-14B-4bit", None),
        ("mlx-community/Qwen3-30B-A3B-4bit", None),
    ],
)
def test_conversions_by_name(name, target):
    assert getattr(pair_by_name(name), "target", None) == target


def test_a_hub_model_by_name_and_never_by_shape(chosen, hub):
    hub.repositories |= {"anyone/Qwen3.8-27B-6bit": QWEN38, "anyone/Other-27B": QWEN38}
    assert chosen("anyone/Qwen3.8-27B-6bit") == (
        "Drafting with incoai/Qwen3.8-27B-DFlash2: the model's name matches Qwen3.8-27B."
    )
    assert chosen("anyone/Other-27B") is None


def test_a_local_folder_by_its_config(chosen, hub, tmp_path):
    muse = CHECKPOINTS / "mlx-community--Muse-Glimmer-30B-4bit" / "config.reconstructed.json"
    hub.repositories["z-lab/Muse-Glimmer-30B-DFlash2"] = (
        CHECKPOINTS / "z-lab--Muse-Glimmer-30B-DFlash2"
    )
    for config, expected in [(QWEN38 / "config.json", "incoai/Qwen3.8"), (muse, "z-lab/Muse")]:
        shutil.copyfile(config, tmp_path / "config.json")
        assert chosen(tmp_path).startswith(f"Drafting with {expected}")
        assert "the model's config matches" in chosen(tmp_path)


def test_a_known_drafter_that_cannot_be_had_leaves_plain_decoding(chosen, hub):
    hub.repositories = {"incoai/Qwen3.8-27B-DFlash2": GatedRepoError.__new__(GatedRepoError)}
    with pytest.warns(RuntimeWarning, match="cannot be used. incoai/Qwen3.8-27B-DFlash2 is gated"):
        assert chosen(QWEN38) is None


def test_the_first_drafter_that_fits_is_the_only_one_downloaded(
    dflash2, hub, monkeypatch, target_folder, drafter_folder, tmp_path
):
    retrained = save_drafter(tmp_path / "retrained")
    edit_json(retrained / "config.json", num_target_layers=9)
    hub.repositories = {
        "x/Tiny-1B-4bit": target_folder,
        "a/first": retrained,
        "a/second": drafter_folder,
    }
    pairs = [KnownPair("Tiny-1B", ["a/first", "a/second"], "llama")]
    monkeypatch.setattr(pairing, "known_pairs", lambda: pairs)
    code, _, err = dflash2("generate", "--model", "x/Tiny-1B-4bit", "-p", "hi", "-m", 4)
    assert code == 0
    assert "Drafting with a/second" in err
    assert hub.weights_downloaded == [
        "a/second/model.safetensors",
        "x/Tiny-1B-4bit/model.safetensors",
    ]
    assert load("x/Tiny-1B-4bit")[2] is not None
    assert load("x/Tiny-1B-4bit", draft_model=False)[2] is None


def test_the_models_command(dflash2):
    code, out, _ = dflash2("models")
    assert code == 0
    assert out.splitlines()[1].split() == ["Qwen3.8-27B", "incoai/Qwen3.8-27B-DFlash2"]
    assert all(name in out for pair in pairing.known_pairs() for name in pair.drafters)
    marked = {line.split()[0] for line in out.splitlines() if line.split()[1:2] == ["*"]}
    assert marked == {"Qwen3.8-Flash-Next", "GLM-5.3-Flash", "Flint"}
