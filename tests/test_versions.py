"""Other versions of MLX's packages than the tested ones."""

from importlib import metadata

import pytest

import dflash2_mlx
from dflash2_mlx import DFlashError
from tests.support import DATA


@pytest.fixture
def installed(monkeypatch):
    versions, real = {}, metadata.version
    monkeypatch.setattr(metadata, "version", lambda name: versions.get(name) or real(name))
    return versions


@pytest.mark.parametrize(("name", "version"), [("mlx", "9.0.0.dev1"), ("mlx-lm", "0.32.0")])
def test_one_line_names_what_to_install(installed, dflash2, name, version):
    installed[name] = version
    code, _, err = dflash2("models")
    assert (code, err.count("\n")) == (1, 1)
    assert f"{name} {version} is not a tested version. Run: pip install '{name}<" in err
    with pytest.raises(DFlashError, match="is not a tested version"):
        dflash2_mlx.load  # noqa: B018


def test_another_mlx_vlm_stops_only_images(installed, dflash2):
    pytest.importorskip("PIL", reason="the vision extra is not installed")
    installed["mlx-vlm"] = "0.3.0"
    words = ["generate", "--model", DATA / "images/model", "--no-draft", "-p", "w1", "-m", 1]
    assert dflash2(*words)[0] == 0
    code, _, err = dflash2(*words, "--image", DATA / "images/image0.png")
    assert (code, "mlx-vlm 0.3.0 is not a tested version" in err) == (1, True)
