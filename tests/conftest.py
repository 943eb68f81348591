import io
import os
import signal
import tempfile
from pathlib import Path

# Recent Apple GPUs otherwise round float32 products, and the tests compare them closely.
os.environ.setdefault("MLX_ENABLE_TF32", "0")
if worker := os.environ.get("PYTEST_XDIST_WORKER"):
    # On a CPU, MLX builds compiled functions in the temporary folder, and workers would collide.
    own = Path(tempfile.gettempdir(), f"dflash2-mlx-{os.getuid()}-{worker}")
    own.mkdir(mode=0o700, exist_ok=True)
    os.environ["TMPDIR"] = str(own)

import pytest
from huggingface_hub.errors import LocalEntryNotFoundError
from hypothesis import settings

from dflash2_mlx import DFlashError, load, load_drafter
from dflash2_mlx.cli.main import main
from dflash2_mlx.loading import pairing
from dflash2_mlx.loading.target_files import TargetFiles
from dflash2_mlx.system.blas import use_openblas
from tests.support import SMALL_DRAFTER
from tests.support.hub import FakeHub
from tests.support.replay import Replay
from tests.support.tiny import save_drafter, save_target

use_openblas()
# A shell's background job starts with Ctrl-C ignored, and some tests send it.
signal.signal(signal.SIGINT, signal.default_int_handler)
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def small_target_folder():
    try:
        return TargetFiles(pairing.SMALL_MODEL).fetch()
    except DFlashError as error:
        if not isinstance(error.__cause__, LocalEntryNotFoundError):
            raise
        pytest.skip(f"the hub cannot be reached: {error}")


@pytest.fixture(scope="session")
def small_target(small_target_folder):
    """(model, tokenizer), in float32."""
    return load(small_target_folder, dtype="float32")[:2]


@pytest.fixture
def target_folder(tmp_path):
    return save_target(tmp_path / "target", "qwen3_5")


@pytest.fixture
def drafter_folder(tmp_path):
    return save_drafter(tmp_path / "drafter")


@pytest.fixture
def hub(monkeypatch, tmp_path):
    return FakeHub(monkeypatch, tmp_path / "hub")


@pytest.fixture
def dflash2(capsys, monkeypatch):
    """Runs the command in this process, and gives (exit code, stdout, stderr)."""

    def run(*args, stdin=b""):
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(stdin), encoding="utf-8"))
        capsys.readouterr()
        try:
            code = main([str(arg) for arg in args])
        except SystemExit as exit:
            code = exit.code
        return code, *capsys.readouterr()

    return run


@pytest.fixture
def pair_flags(target_folder, drafter_folder):
    return ["--model", target_folder, "--draft-model", drafter_folder]


@pytest.fixture(scope="session")
def replay(small_target):
    return Replay(small_target[0])


@pytest.fixture(scope="session")
def trained_cycles(replay):
    return replay.cycles(load_drafter(SMALL_DRAFTER, bits=None))
