"""The built wheel, away from the checkout."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    source, wheels, site = (tmp_path_factory.mktemp(name) for name in ("source", "wheels", "site"))
    skipped = shutil.ignore_patterns(".*", "*.egg-info", "build", "dist", "data", "__pycache__")
    shutil.copytree(ROOT, source, symlinks=True, ignore=skipped, dirs_exist_ok=True)
    build = f"from setuptools.build_meta import build_wheel; build_wheel({str(wheels)!r})"
    subprocess.run([sys.executable, "-c", build], cwd=source, check=True, capture_output=True)
    with zipfile.ZipFile(next(wheels.glob("*.whl"))) as wheel:
        wheel.extractall(site)
    return site


def test_the_wheel_has_one_top_level_package_and_all_its_data(installed):
    top_level = {path.name for path in installed.iterdir() if path.suffix != ".dist-info"}
    assert top_level == {"dflash2_mlx"}
    for folder, _, names in os.walk(ROOT / "dflash2_mlx", followlinks=True):
        for name in names:
            if not name.endswith(".pyc") and not name.startswith("."):
                assert (installed / Path(folder, name).relative_to(ROOT)).is_file()


def test_the_wheel_runs_the_main_job(installed, small_target_folder):
    command = [sys.executable, "-m", "dflash2_mlx", "generate", "-m", "12", "--prompt", "-"]
    result = subprocess.run(
        command,
        cwd=installed,
        input="What is the capital of France?",
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    assert "Paris" in result.stdout
    assert "Using the small pair" in result.stderr
    assert "--draft-model incoai/Qwen3.8-27B-DFlash2" in result.stderr
    assert "acceptance length" in result.stderr.splitlines()[-1]
