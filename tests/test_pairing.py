"""Finding the drafter from the model alone."""

import json
import shutil

import mlx.core as mx
import pytest

from dflash2_mlx import DFlashError, load, load_drafter
from dflash2_mlx.cli import quantize
from dflash2_mlx.drafter.formats.checkpoint import drafter_bytes
from dflash2_mlx.drafter.formats.source import parse_config
from dflash2_mlx.loading import capacity, known_pairs
from dflash2_mlx.loading.known_pairs import KnownDrafter, KnownPair, pair_by_name
from dflash2_mlx.loading.pairing import find_drafter, named_drafter
from dflash2_mlx.loading.target_files import TargetFiles
from dflash2_mlx.system.hub import Repository
from dflash2_mlx.target.options import CacheOptions
from tests.support import CHECKPOINTS, edit_json, read_config
from tests.support.heads import REFERENCE, as_qwens, beside, in_shards, tensors_in
from tests.support.hub import GATED
from tests.support.tiny import save_drafter

QWEN38 = CHECKPOINTS / "mlx-community--Qwen3.8-27B-4bit"
NEMOTRON = "Nemotron-3.5-Lightning-30B-A3B"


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
        ("mlx-community/Laguna-XS-2.1-4bit", "Laguna-XS-2.1"),
        ("mlx-community/Laguna-S-2.1-oQ2e", "Laguna-S-2.1"),
        (f"mlx-community/NVIDIA-{NEMOTRON}-4bit", NEMOTRON),
        ("mlx-community/gemma-4-31b-it-4bit", "gemma-4-31B-it"),
        ("mlx-community/Kimi-K2.6-mlx-DQ3_K_M-q8", "Kimi-K2.6"),
        ("mlx-community/MiMo-V2.6-Flash-RL-mxfp4-q8", "MiMo-V2.6-Flash-RL"),
        ("someone/MiMo-V2.5-Pro-4bit", "MiMo-V2.5-Pro"),
        ("someone/MiMo-V2-Flash-4bit", None),
        ("someone/Laguna-XS.2-4bit", None),
        ("someone/NVIDIA-Nemotron-3-Nano-30B-A3B-4bit", None),
        ("avlp12/Kimi-K3-Alis-MLX-Dynamic-2.10bpw", None),
        ("mlx-community/Qwen3-32B-4bit", None),
        ("mlx-community/Qwen3-30B-A3B-4bit", None),
    ],
)
def test_conversions_by_name(name, target):
    assert getattr(pair_by_name(name), "target", None) == target


def test_a_hub_model_by_name_and_never_by_shape(chosen, hub):
    hub.repositories |= {"anyone/Qwen3.8-27B-6bit": QWEN38, "anyone/Other-27B": QWEN38}
    assert chosen("anyone/Qwen3.8-27B-6bit") == (
        "Drafting with incoai/Qwen3.8-27B-DFlash2: the model's name matches Qwen3.8-27B. "
        "It is DFlash 2, chosen as it is the first choice."
    )
    with pytest.warns(RuntimeWarning) as warned:
        assert chosen("anyone/Other-27B") is None
    assert "own MTP head" in str(warned[0].message)  # this hub has no weights
    assert "--draft-model incoai/Qwen3.8-27B-DFlash2 if it is a fine-tune of Qwen3.8-27B" in str(
        warned[1].message
    )
    assert hub.weights_downloaded == []
    files = TargetFiles("anyone/Other-27B")
    with pytest.raises(DFlashError, match=r"Try --draft-model \S+dspark if it is a fine-tune"):
        named_drafter("dspark", files.repository, files.config, print)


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
    hub.repositories = {"incoai/Qwen3.8-27B-DFlash2": GATED}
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
    pairs = [
        KnownPair(
            "Tiny-1B", [KnownDrafter(name, "DFlash 2") for name in ("a/first", "a/second")], "llama"
        )
    ]
    monkeypatch.setattr(known_pairs, "known_pairs", lambda: pairs)
    code, _, err = dflash2("generate", "--model", "x/Tiny-1B-4bit", "-p", "hi", "-m", 4)
    assert code == 0
    assert "Drafting with a/second" in err
    assert hub.weights_downloaded == [
        "a/second/model.safetensors",
        "x/Tiny-1B-4bit/model.safetensors",
    ]
    assert load("x/Tiny-1B-4bit")[2] is not None
    assert load("x/Tiny-1B-4bit", draft_model=False)[2] is None


def test_the_models_command(dflash2, hub):
    code, out, _ = dflash2("models")
    assert code == 0
    assert out.partition("KNOWN MODEL")[2].splitlines()[1].split() == [
        "Qwen3.8-27B",
        "DFlash",
        "2",
        "1.27",
        "incoai/Qwen3.8-27B-DFlash2",
    ]
    assert all(each.name in out for pair in known_pairs.known_pairs() for each in pair.drafters)
    marked = {line.split()[0] for line in out.splitlines() if line.split()[1:2] == ["*"]}
    mimo = {"MiMo-V2.6-Flash-RL", "MiMo-V2.5-Pro", "MiMo-V2.5"}
    assert marked == {"Qwen3.8-Flash-Next", "GLM-5.3-Flash", "Flint", *mimo}
    assert "incoai/GLM-5.3-Flash-DFlash2 (CC BY-NC-ND 4.0: no commercial use)" in out


def test_a_licence_that_forbids_commercial_use_is_named_with_the_choice(
    chosen, hub, target_folder, drafter_folder
):
    hub.repositories = {"x/GLM-5.3-Flash": target_folder}
    hub.repositories["incoai/GLM-5.3-Flash-DFlash2"] = drafter_folder
    assert "Its licence, CC BY-NC-ND 4.0, forbids commercial use." in chosen("x/GLM-5.3-Flash")


DFLASH2, DSPARK, MTP = (
    "incoai/Qwen3.8-27B-DFlash2",
    "RedHatAI/Qwen3.8-27B-speculator.dspark",
    "mlx-community/Qwen3.8-27B-MTP-4bit",
)


def real_config(name):
    name = name.removesuffix("/dflash")
    folder = CHECKPOINTS / name.replace("incoai/Qwen3.8", "z-lab/Qwen3.8").replace("/", "--")
    return next(folder.glob("config*.json"), None)


def test_the_table_is_in_order_and_agrees_with_the_real_configs():
    checked = 0
    for pair in known_pairs.known_pairs():
        kinds = [each.kind for each in pair.drafters]
        assert kinds == sorted(kinds, key=["DFlash 2", "DSpark", "DFlash 1", "MTP"].index)
        for name, kind, gigabytes, _ in pair.drafters:
            if gigabytes and (path := real_config(name)):
                config, checked = read_config(path), checked + 1
                size = drafter_bytes(config, 8 if name.endswith("8bit") else 4) / 1e9
                assert (kind, gigabytes) == (config.kind, pytest.approx(size, abs=0.006))
    assert checked >= 15


@pytest.mark.parametrize(
    ("gigabytes", "options", "expected", "reason"),
    [
        (25.7, {}, DFLASH2, "it is the first choice"),
        (19.8, {}, MTP, f"{DFLASH2} would not fit this Mac beside 32K of context"),
        (19.3, {"kv_bits": 4}, DFLASH2, "it is the first choice"),
        (17.1, {}, MTP, "it needs the least memory, though it would not fit"),
    ],
)
def test_a_smaller_drafter_where_the_larger_would_not_fit(
    hub, monkeypatch, tmp_path, gigabytes, options, expected, reason
):
    for index, name in enumerate((DFLASH2, DSPARK, MTP)):
        (folder := tmp_path / str(index)).mkdir()
        hub.repositories[name] = shutil.copy(real_config(name), folder / "config.json").parent
    monkeypatch.setattr(capacity, "recommended_bytes", lambda: int(gigabytes * 1e9))
    files, said = TargetFiles(QWEN38), []
    lack = capacity.Room(files, "auto", CacheOptions(**options)).lack
    assert (
        find_drafter(files.repository, files.config, said.append, lack).repository.name == expected
    )
    assert reason in said[0]

    # The next start, with the weights on disk, gives the same reason and asks the hub nothing.
    mx.save_safetensors(str(hub.repositories[expected] / "model.safetensors"), {"x": mx.zeros(1)})
    Repository(expected).download(["*"])
    hub.requests.clear()
    find_drafter(files.repository, files.config, said.append, lack)
    assert (said[1], hub.requests) == (said[0], [])


def test_a_mirror_on_disk_is_not_said_to_be_slower(chosen, hub, drafter_folder):
    mirror = DFLASH2.replace("incoai", "z-lab")
    shutil.copyfile(real_config(mirror), drafter_folder / "config.json")
    hub.repositories[mirror] = drafter_folder
    Repository(mirror).download(["*"])
    assert chosen(QWEN38).endswith("It is DFlash 2, chosen as it is on disk already.")


def test_the_order_of_the_kinds(tiny_kinds, hub):
    files = TargetFiles("x/Tiny-1B")
    for name, kind in tiny_kinds.items():
        assert find_drafter(files.repository, files.config, print).config.kind == kind
        del hub.repositories[name]
        shutil.rmtree(hub.cache / f"models--{name.replace('/', '--')}")


def test_a_word_picks_a_kind_and_what_is_on_disk_then_goes_first(tiny_kinds, dflash2):
    def said(*flags):
        code, _, err = dflash2("generate", "--model", "x/Tiny-1B", "-p", "hi", "-m", 4, *flags)
        assert code == 0, err
        return " ".join(err.split())

    assert "Drafting with a/head" in said("--draft-model", "mtp")
    assert "It is MTP, chosen as it is on disk already; --draft-model a/two may be" in said()
    assert "Drafting with a/spark" in said("--draft-model", "dspark")
    assert "Drafting with a/spark" in said()
    assert "Drafting with a/two" in said("--draft-model", "dflash")
    assert "It is DFlash 2, chosen as it is the first choice" in said()


@pytest.mark.parametrize(
    ("on_disk", "expected"), [(["a/head"], "Drafting with a/head"), ([], "Drafts are copied")]
)
def test_offline_with_only_the_config_of_the_first_choice(
    tiny_kinds, hub, dflash2, on_disk, expected
):
    for name in ["x/Tiny-1B", *on_disk]:
        Repository(name).download(["*"])
    Repository("a/two").file("config.json")
    hub.is_down = True
    hub.requests.clear()
    code, _, err = dflash2("generate", "--model", "x/Tiny-1B", "-p", "hi", "-m", 2)
    assert (code, expected in " ".join(err.split())) == (0, True), err
    assert len(hub.requests) <= 1  # on a stalled network each would wait for a timeout


def test_a_drafter_whose_download_fails_gives_way_to_the_next(tiny_kinds, hub):
    hub.withheld = {"a/two/model.safetensors"}
    assert load("x/Tiny-1B")[2].config.kind == "DSpark"


def test_a_folder_goes_before_the_word_of_its_name(tiny_kinds, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "one").rename("mtp")
    assert load("x/Tiny-1B", "mtp")[2].config.kind == "DFlash 1"


def test_a_word_with_no_known_drafter(target_folder):
    with pytest.raises(DFlashError, match=r"No dspark drafter is known for .*`dflash2 models`"):
        load(target_folder, "dspark")


def test_a_models_own_head_is_found(dflash2, tmp_path):
    pack = in_shards(REFERENCE / "target", tmp_path / "p", as_qwens(tensors_in(REFERENCE / "head")))
    code, _, err = dflash2("generate", "--model", pack, "-p", "hi", "-m", 4)
    assert (code, "Drafting with the model's own head" in err) == (0, True)
    assert load(pack, "mtp")[2].config.kind == "MTP"
    assert load(REFERENCE / "target")[2] is None
    unusable = beside(REFERENCE / "target", tmp_path / "q", {"mtp.fc.weight": mx.zeros(3)})
    with pytest.warns(RuntimeWarning, match="own MTP head cannot be used"):
        assert load(unusable)[2] is None
    with pytest.raises(DFlashError, match=r"mtp\.safetensors: tensor .* is missing"):
        load(unusable, "mtp")
    with pytest.raises(DFlashError, match="No mtp drafter is known"):
        load(REFERENCE / "target", "mtp")


def test_kv_flags_that_the_model_cannot_take_are_refused_on_a_mac(tiny_kinds, dflash2, monkeypatch):
    monkeypatch.setattr(capacity, "recommended_bytes", lambda: 10**10)
    flags = ["--kv-bits", 4, "--kv-group-size", 128]
    code, _, err = dflash2("generate", "--model", "x/Tiny-1B", "-p", "hi", *flags)
    assert (code, "--kv-group-size 128 does not divide" in err) == (1, True)


def test_a_word_needs_a_model(hub, dflash2, tmp_path):
    with pytest.raises(DFlashError, match="Which mtp drafter is meant depends on the model"):
        load_drafter("mtp")
    code, _, err = dflash2("quantize", "--hf-path", "dspark", "--mlx-path", tmp_path / "new")
    assert (code, "depends on the model" in err) == (1, True)


def test_quantizing_by_a_word_into_a_folder_of_that_name(
    tiny_kinds, dflash2, monkeypatch, tmp_path
):
    sources = []
    real = quantize.open_models
    monkeypatch.setattr(quantize, "_acceptance", lambda *_: 1.0)
    monkeypatch.setattr(
        quantize, "open_models", lambda *args, **kw: sources.extend(args[1]) or real(*args, **kw)
    )
    monkeypatch.chdir(tmp_path)
    code, _, err = dflash2("quantize", "--hf-path=mtp", "--mlx-path=mtp", "--model=x/Tiny-1B")
    assert (code, "a/head" in err, sources) == (0, True, ["a/head"])


def test_a_command_chooses_by_the_room_that_its_kv_flags_leave(tiny_kinds, dflash2, monkeypatch):
    def lack(self, config):
        return config.kind != ("DSpark" if self.cache_options.kv_bits else "MTP")

    monkeypatch.setattr(capacity.Room, "lack", lack)
    command = ["generate", "--model", "x/Tiny-1B", "-p", "hi", "-m", 1]
    assert "It is MTP" in dflash2(*command)[2]
    assert "It is DSpark" in dflash2(*command, "--kv-bits", 8, "--kv-group-size", 32)[2]


def test_on_several_ranks_a_drafter_needs_room_beside_rank_0s_share(monkeypatch):
    path, files = real_config(DFLASH2), TargetFiles(QWEN38)
    config = parse_config(json.loads(path.read_text()), path)

    def lack(gigabytes, *followers, pipeline=False):
        monkeypatch.setattr(capacity, "recommended_bytes", lambda: gigabytes * 10**9)
        others = [each * 10**9 for each in followers]
        return capacity.Room(files, "auto", CacheOptions(), others, pipeline).lack(config) / 1e9

    # Of 15.1 GB of weights, 1.4 stay whole. The caches of 32,768 tokens take 2.8 GB.
    assert lack(10) - lack(10, 10) == pytest.approx((13.7 + 2.8) / 2, abs=0.1)
    assert lack(10, 64) == lack(10, 10) > 0 == lack(10, 64, pipeline=True)
    assert lack(10, 8, pipeline=True) == pytest.approx(lack(10, 10, pipeline=True) + 2)
