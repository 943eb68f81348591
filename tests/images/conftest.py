import mlx.core as mx
import pytest

from dflash2_mlx import load

from .seeing import REFERENCE, save_seeing


@pytest.fixture(scope="session")
def cases():
    return mx.load(str(REFERENCE / "expected" / "cases.safetensors"))


@pytest.fixture(scope="session")
def reference(vision_extra):
    """(model, tokenizer)"""
    return load(REFERENCE / "model", False)[:2]


@pytest.fixture(scope="session")
def seeing_folder(vision_extra, tmp_path_factory):
    """For a family, a tiny checkpoint with a tower and the real chat template."""
    folders = {}

    def folder_of(family="qwen3_5"):
        if family not in folders:
            folders[family] = save_seeing(tmp_path_factory.mktemp(family), family)
        return folders[family]

    return folder_of
