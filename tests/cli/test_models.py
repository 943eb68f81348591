"""`pull`, `rm` and `models`."""

import io
import os
import pty
import shutil

import pytest
from rich.filesize import decimal

import dflash2_mlx.cli.models  # noqa: F401  (now, or it would keep the patched table of pairs)
from dflash2_mlx.cli.main import main
from dflash2_mlx.drafter.formats.checkpoint import Checkpoint
from dflash2_mlx.loading.capacity import Room
from dflash2_mlx.system.hub import Repository, cached_names

pytestmark = pytest.mark.usefixtures("tiny_kinds", "lm_studio")
MODEL, OTHER = "x/Tiny-1B", "y/Tiny-1B-8bit"


def test_what_is_pulled_runs_without_the_hub(dflash2, hub, monkeypatch):
    with monkeypatch.context() as patch:
        patch.delattr("mlx_lm.load")
        patch.delattr(Checkpoint, "matrices")
        code, out, err = dflash2("pull", MODEL)
    assert (code, "Downloading the model" in err) == (0, True), err
    assert [line.partition(":")[0] for line in out.splitlines()] == ["Model", "Drafter"]
    assert hub.weights_downloaded == ["a/two/model.safetensors", f"{MODEL}/model.safetensors"]
    hub.requests.clear()
    _, again, err = dflash2("pull", MODEL)
    assert (again, "Downloading" in err) == (out, False)
    assert "Drafting with a/two" in dflash2("generate", "--model", MODEL, "-p", "hi", "-m", 1)[2]
    assert hub.requests == []


@pytest.mark.parametrize(
    ("flags", "drafters"), [(["--no-draft"], []), (["--draft-model", "mtp"], ["a/head"])]
)
def test_pull_fetches_the_drafter_that_is_asked_for(dflash2, hub, flags, drafters):
    assert dflash2("pull", MODEL, *flags)[0] == 0
    assert hub.weights_downloaded == [f"{name}/model.safetensors" for name in [*drafters, MODEL]]


def test_pull_passes_over_a_drafter_that_would_not_fit(dflash2, hub, monkeypatch):
    monkeypatch.setattr(Room, "lack", lambda _, config: config.kind != "MTP")
    dflash2("pull", MODEL)
    assert hub.weights_downloaded == ["a/head/model.safetensors", f"{MODEL}/model.safetensors"]


def test_pull_fails_if_a_part_is_missing(dflash2, hub, tiny_kinds):
    code, _, err = dflash2("pull", MODEL, "--draft-model", "a/typo")
    assert (code, "a/typo is neither" in err, hub.weights_downloaded) == (1, True, [])
    hub.withheld = {f"{name}/model.safetensors" for name in tiny_kinds}
    code, _, err = dflash2("pull", MODEL)
    assert (code, "but no drafter is" in err) == (1, True)
    hub.repositories["x/Unknown"] = hub.repositories[MODEL]
    code, _, err = dflash2("pull", "x/Unknown")
    assert (code, "No drafter is known" in err) == (0, True)


def test_lm_studios_model_is_neither_fetched_nor_removed(dflash2, hub, lm_studio):
    folder = shutil.copytree(hub.repositories[MODEL], lm_studio / MODEL)
    assert f"in {folder}\n" in dflash2("pull", MODEL)[1]
    assert cached_names() == {"a/two"}
    code, _, err = dflash2("rm", MODEL, "--yes")
    assert (code, "Remove it in LM Studio" in err, cached_names()) == (1, True, {"a/two"})
    Repository(MODEL).download(["*"])
    assert dflash2("rm", MODEL, "--yes")[0] == 0
    assert (cached_names(), (folder / "model.safetensors").exists()) == ({"a/two"}, True)


def test_a_drafter_leaves_with_its_last_model(dflash2, hub):
    hub.repositories[OTHER] = hub.repositories[MODEL]  # so both have the same commit
    for name in [MODEL, OTHER]:
        dflash2("pull", name)
    hub.requests.clear()
    assert f"a/two stays, for {OTHER}" in dflash2("rm", MODEL, "--yes")[2]
    assert cached_names() == {OTHER, "a/two"}
    assert dflash2("rm", OTHER, "--yes")[1].startswith(f"Removed {OTHER}, a/two (")
    assert (cached_names(), hub.requests) == (set(), [])


def test_rm_of_one_part_and_of_stopped_downloads(dflash2, hub):
    dflash2("pull", MODEL)
    dflash2("pull", MODEL, "--draft-model", "mtp")
    assert f"a drafter of {MODEL}" in dflash2("rm", "a/head", "-y")[2]
    assert cached_names() == {MODEL, "a/two"}
    dflash2("rm", MODEL, "-y", "--keep-drafter")
    assert cached_names() == {"a/two"}
    Repository(MODEL).file("config.json")
    (hub.cache / "models--b--begun/blobs").mkdir(parents=True)
    assert [dflash2("rm", name, "-y")[0] for name in [MODEL, "b/begun"]] == [0, 0]
    assert cached_names() == set()


@pytest.mark.parametrize(("typed", "left"), [("y\n", 0), ("\n", 2), ("no\n", 2), ("\x04", 2)])
def test_rm_asks(dflash2, capsys, monkeypatch, typed, left):
    dflash2("pull", MODEL)
    code, _, err = dflash2("rm", MODEL, stdin=b"y\n")
    assert (code, "Add --yes" in err, len(cached_names())) == (1, True, 2)
    keyboard, terminal = pty.openpty()
    with io.FileIO(keyboard, "w"), os.fdopen(terminal) as stdin:
        os.write(keyboard, typed.encode())
        monkeypatch.setattr("sys.stdin", stdin)
        assert (main(["rm", MODEL]), len(cached_names())) == (1 if left else 0, left)
    assert "  a/two (" in capsys.readouterr().err


def test_rm_leaves_a_users_folder(dflash2, hub):
    folder = hub.repositories[MODEL]
    dflash2("pull", MODEL)
    for name, message in [(folder, "of your own"), (f"{MODEL}@v2", f"mean {MODEL}?"), ("", "not")]:
        code, _, err = dflash2("rm", name, "--yes")
        assert (code, message in err) == (1, True), err
    (hub.cache / "models--a--link").symlink_to(folder)
    assert dflash2("rm", "a/link", "--yes")[0] == 0
    assert (cached_names(), (folder / "config.json").exists()) == ({MODEL, "a/two"}, True)


def test_models_shows_the_disk_first(dflash2, hub, lm_studio):
    def table():
        hub.requests.clear()
        code, out, err = dflash2("models")
        assert (code, err, hub.requests) == (0, "", [])
        return [" ".join(line.split()) for line in out.partition("\n\n")[0].splitlines()]

    def size_of(name, pattern):
        return decimal(sum(path.stat().st_size for path in hub.repositories[name].glob(pattern)))

    assert table()[0].startswith("No model is on disk")
    dflash2("pull", MODEL, "--no-draft")
    shutil.copytree(hub.repositories[MODEL], lm_studio / "z/Other")
    size = size_of(MODEL, "*")
    assert table()[1:] == [
        f"{MODEL} {size} hub cache none; `dflash2 pull {MODEL}`",
        f"z/Other {size} LM Studio none is known",
    ]
    for drafter in ["a/head", "a/two"]:
        dflash2("pull", MODEL, "--draft-model", drafter)
    assert table()[1:3] == [
        f"{MODEL} {size} hub cache a/two (DFlash 2, {size_of('a/two', 'model.*')})",
        f"a/head (MTP, {size_of('a/head', 'model.*')})",
    ]
