"""`mask_embedding.pt`, in files that PyTorch wrote."""

import pickle
import shutil
import zipfile
from pathlib import Path

import pytest

from dflash2_mlx import DFlashError, load_drafter
from dflash2_mlx.drafter.formats.torch_file import read_mask_embedding
from tests.support import CHECKPOINTS, read_config
from tests.support.tiny import save_drafter

FILES, NAME = CHECKPOINTS.parent / "mask-embedding", "mask_embedding.pt"
ROW = [(index - 20) / 16 for index in range(64)]


def with_mask(folder, file=NAME, members=None):
    """`members` replace those of the zip that have these names."""
    shutil.copyfile(FILES / file, folder / NAME)
    if members:
        with zipfile.ZipFile(FILES / file) as old, zipfile.ZipFile(folder / NAME, "w") as new:
            for name in old.namelist():
                data = members.get(name.partition("/")[2], old.read(name))
                new.writestr(name, data, zipfile.ZIP_DEFLATED)
    return folder


@pytest.mark.parametrize("file", [NAME, "view.pt"])
def test_the_row_is_read(drafter_folder, file):
    assert load_drafter(with_mask(drafter_folder, file)).mask_embedding.tolist() == ROW


def test_it_is_pulled_and_survives_offline_and_in_a_quantized_copy(
    tiny_kinds, hub, dflash2, tmp_path
):
    with_mask(hub.repositories["a/two"])
    assert dflash2("pull", "x/Tiny-1B")[0] == 0
    assert hub.downloaded.index(f"a/two/{NAME}") < hub.downloaded.index("a/two/model.safetensors")
    hub.is_down = True
    assert load_drafter("a/two").mask_embedding.tolist() == ROW
    assert dflash2("quantize", "--hf-path", "a/two", "--mlx-path", tmp_path / "copy")[0] == 0
    assert load_drafter(tmp_path / "copy").mask_embedding.tolist() == ROW


@pytest.mark.parametrize("change", [{"mask_token_id": 4}, {"hidden_size": 128}])
def test_another_drafters_is_refused(tmp_path, change):
    with pytest.raises(DFlashError, match="has 64 values for token 3, but the config"):
        load_drafter(with_mask(save_drafter(tmp_path / "other", **change)))


@pytest.mark.parametrize(
    ("file", "members", "message"),
    [
        ("table.pt", {}, r"\[3, 64\], and not one whole row"),
        ("column.pt", {}, "not one whole row"),
        ("legacy.pt", {}, "not a zip file"),
        (NAME, {"data/0": bytes(100)}, "cut off"),
        (NAME, {"data/0": bytes(2**24 + 1)}, "may expand to over"),
        (NAME, {"data/0": b"\xff" * 128}, "mask_embedding holds NaN"),
        (NAME, {"byteorder": b"big"}, "not little-endian"),
        (NAME, {"data.pkl": pickle.dumps({"mask_token_id": 3}, 2)}, "must hold one tensor"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_anything_else_is_refused(drafter_folder, file, members, message):
    with pytest.raises(DFlashError, match=message):
        load_drafter(with_mask(drafter_folder, file, members))


@pytest.mark.parametrize("protocol", [2, 4])
def test_nothing_in_it_is_run(drafter_folder, tmp_path, protocol):
    class Touching:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    with_mask(drafter_folder, members={"data.pkl": pickle.dumps(Touching(), protocol)})
    with pytest.raises(DFlashError, match=r"it names|protocol"):
        load_drafter(drafter_folder)
    assert not (tmp_path / "ran").exists()


def test_a_changed_byte_gives_the_row_or_a_clear_error(drafter_folder):
    config, whole = read_config(drafter_folder / "config.json"), (FILES / NAME).read_bytes()
    path, refused = drafter_folder / NAME, 0
    for index in range(0, len(whole), 7):
        path.write_bytes(whole[:index] + bytes([whole[index] ^ 0x55]) + whole[index + 1 :])
        try:
            assert read_mask_embedding(path, config).tolist() == ROW
        except DFlashError:
            refused += 1
    assert refused > 50
