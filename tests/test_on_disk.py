"""What is on disk, in the hub's cache and among LM Studio's models, and loading with that alone."""

import json
import shutil

import pytest

from dflash2_mlx import DFlashError
from dflash2_mlx.loading.load import open_models
from dflash2_mlx.loading.on_disk import model_on_disk, models_on_disk
from dflash2_mlx.loading.target_files import TargetFiles
from dflash2_mlx.system.hub import Repository
from dflash2_mlx.system.lm_studio import FOLDER_VARIABLE


def download(hub, *names):
    for name in names:
        Repository(name).download(["*"])
    hub.requests.clear()


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_only_whole_text_models_are_listed(hub, lm_studio, target_folder, drafter_folder):
    hub.repositories = {"a/whole": target_folder, "a/half": target_folder, "a/d": drafter_folder}
    download(hub, "a/whole", "a/d")
    Repository("a/half").download(["*.json"])
    (hub.cache / "models--a--empty").mkdir()
    (hub.cache / "models--a--file").touch()

    def copy(name):
        return shutil.copytree(target_folder, lm_studio / name)

    copy("a/whole")
    edit_config(copy("b/Good"), quantization={"bits": 4}, architectures=["Qwen3ForCausalLM"])
    edit_config(copy("b/classifier"), architectures=["Qwen3ForSequenceClassification"])
    edit_config(copy("b/unknown"), model_type="bert")
    edit_config(copy("b/odd"), model_type=[".", 1])
    edit_config(copy("b/with-code"), model_file="model.py")
    edit_config(copy("b/speculator"), speculators_model_type="dflash")
    copy("b/Qwen3-Embedding")
    copy("b/with space")
    (copy("b/sentences") / "modules.json").write_text("[]")
    (copy("b/arriving") / "downloading_chat_template.jinja.part").touch()
    (copy("b/cut") / "model.safetensors").write_bytes(b"cut")
    (copy("b/no-json") / "config.json").write_text("{")
    (copy("b/no-tokenizer") / "tokenizer_config.json").unlink()
    (copy("b/gguf") / "model.safetensors").rename(lm_studio / "b/gguf/model.gguf")
    (lm_studio / "b/.DS_Store").touch()

    hub.requests.clear()
    listed = models_on_disk()
    assert [(each.name, each.store, each.model_type, each.bits) for each in listed] == [
        ("a/whole", "hub cache", "qwen3_5", None),
        ("b/Good", "LM Studio", "qwen3_5", 4),
    ]
    assert listed[0].size == sum(path.stat().st_size for path in target_folder.iterdir())
    names = ["a/half", "a/d", *(f"{p.parent.name}/{p.name}" for p in lm_studio.glob("*/*"))]
    assert list(filter(None, map(model_on_disk, sorted(names)))) == listed
    assert hub.requests == []


def test_a_clients_text_is_never_a_path(hub, lm_studio, target_folder, monkeypatch, tmp_path):
    hub.repositories = {"a/b": target_folder}
    download(hub, "a/b")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in ["a/b", "c/d", "hf:/a/b"]:
        shutil.copytree(target_folder, name)
    lm_studio.mkdir()
    texts = ["gpt-4o", "", "c/d", "./c/d", "~/target", "../target", "target", str(target_folder)]
    texts += ["a/b@main", "a/b/", "a/b\n", "a/b\0", "a--b", "A/B", "hf://a/b", "a/\ud800"]
    assert not any(map(model_on_disk, [*texts, "a/" + "b" * 2**20]))
    files = TargetFiles(model_on_disk("a/b").location, downloads=False)
    assert (files.repository.name, files.fetch().is_relative_to(hub.cache)) == ("a/b", True)
    assert hub.requests == []


@pytest.mark.parametrize(
    ("root", "files"),
    [
        (".lmstudio/models", {".lmstudio/settings.json": "{", ".lmstudio-home-pointer": "\0"}),
        (".cache/lm-studio/models", {}),
        ("big", {".lmstudio/settings.json": '{"downloadsFolder": "HOME/big"}'}),
        ("moved/models", {".lmstudio-home-pointer": "HOME/moved\n"}),
    ],
)
def test_lm_studios_folders(hub, target_folder, monkeypatch, tmp_path, root, files):
    monkeypatch.delenv(FOLDER_VARIABLE)
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / ".lmstudio").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text.replace("HOME", str(tmp_path)))
    folder = shutil.copytree(target_folder, tmp_path / root / "a/b")
    assert [each.folder for each in models_on_disk()] == [folder]
    assert (TargetFiles("a/b").fetch(), hub.requests) == (folder, [])


def test_lm_studios_copies_serve_a_command(tiny_kinds, hub, lm_studio, dflash2):
    for name in ["x/Tiny-1B", "a/head"]:
        shutil.copytree(hub.repositories[name], lm_studio / name)
    code, _, err = dflash2("generate", "--model", "x/Tiny-1B", "-p", "hi", "-m", 2)
    assert (code, "Drafting with a/head" in err, hub.requests) == (0, True, [])
    assert TargetFiles("x/Tiny-1B@main").fetch().is_relative_to(hub.cache)


def drafters_without_downloads(names, announce=print):
    files = TargetFiles("x/Tiny-1B", downloads=False)
    return [each.origin for each in open_models(files, names, announce=announce).read()]


def test_without_downloads_the_hub_is_never_asked(tiny_kinds, hub):
    for name in ["x/Tiny-1B", "a/two"]:
        Repository(name).download(["*.json"])
    hub.requests.clear()
    with pytest.raises(DFlashError, match=r"not whole on disk\. `dflash2 pull x/Tiny-1B` fetches"):
        drafters_without_downloads(None)
    assert hub.requests == []

    download(hub, "x/Tiny-1B")
    with pytest.warns(match="a/two is not on disk. `dflash2 pull x/Tiny-1B` fetches"):
        assert drafters_without_downloads(None) == []
    for given, name in [("a/two", "a/two"), ("a/one", "a/one"), ("mtp", "a/head")]:
        with pytest.raises(DFlashError, match=f"`dflash2 pull x/Tiny-1B --draft-model {name}`"):
            drafters_without_downloads([given])
    assert hub.requests == []

    download(hub, "a/head")
    said = []
    assert drafters_without_downloads(None, said.append) == ["a/head"]
    assert "`dflash2 pull x/Tiny-1B --draft-model a/two` may get a faster one" in said[0]
    assert hub.requests == []
