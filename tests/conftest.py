import tests.environment  # noqa: F401

# isort: split
import gc
import io
import os
import shutil
import signal
from importlib.util import find_spec
from pathlib import Path
from uuid import uuid4

import mlx.core as mx
import pytest
from huggingface_hub.errors import LocalEntryNotFoundError
from hypothesis import settings

from dflash2_mlx import DFlashError, load, load_drafter
from dflash2_mlx.cli.main import main
from dflash2_mlx.config import SMALL_MODEL
from dflash2_mlx.loading import known_pairs
from dflash2_mlx.loading.known_pairs import KnownDrafter, KnownPair
from dflash2_mlx.loading.target_files import TargetFiles
from dflash2_mlx.system.blas import use_openblas
from dflash2_mlx.target.probe import probe
from tests.support import SMALL_DRAFTER
from tests.support.hub import serving_hub
from tests.support.replay import Replay
from tests.support.soak import SOAK
from tests.support.thread_ids import remember_thread_ids
from tests.support.tiny import as_dflash1, as_dspark, save_drafter, save_head, save_target

use_openblas()
if not SOAK:  # the long run has MLX as a user has it
    remember_thread_ids()
# On a CPU, `mx.compile` runs a C++ compiler for each function. See the fixture `compiled`.
if not (SOAK or mx.metal.is_available()):
    os.environ["MLX_DISABLE_COMPILE"] = "1"
    mx.disable_compile()
# A shell's background job starts with Ctrl-C ignored, and some tests send it.
signal.signal(signal.SIGINT, signal.default_int_handler)
# Likewise SIGHUP under `nohup`. A handler, unlike ignoring, does not pass on to a child process.
if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
    signal.signal(signal.SIGHUP, lambda *_: None)
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


def pytest_collection_finish():
    gc.freeze()  # or every full collection would walk all that was imported


@pytest.fixture(autouse=True)
def cache_folder(monkeypatch):
    """So that no test starts from what another has measured. It is made when first written to."""
    folder = Path(os.environ["DFLASH2_CACHE_DIR"], uuid4().hex)
    monkeypatch.setenv("DFLASH2_CACHE_DIR", str(folder))
    return folder


@pytest.fixture
def compiled():
    """`mx.compile` really compiles, as it does for a user."""
    if not (mx.metal.is_available() or shutil.which("g++")):
        pytest.skip("on a CPU `mx.compile` needs a C++ compiler (`g++`), and there is none")
    mx.enable_compile()
    yield
    if "MLX_DISABLE_COMPILE" in os.environ:
        mx.disable_compile()


@pytest.fixture(scope="session")
def vision_extra():
    if not find_spec("mlx_vlm"):
        pytest.skip("the vision extra is not installed: `uv sync --extra vision`")


@pytest.fixture(scope="session")
def known_verdicts():
    return {}


@pytest.fixture
def probed_once(monkeypatch, known_verdicts):
    """Equal models share one run of the probe. Not for tests that change how a target works."""

    def remembering(target, layer_ids):
        model = target.model
        key = type(model), repr(model), repr(model.args), target.parts.dtype
        if SOAK or key not in known_verdicts:
            known_verdicts[key] = probe(target, layer_ids)
        return known_verdicts[key]

    monkeypatch.setattr("dflash2_mlx.target.target.probe", remembering)


@pytest.fixture(scope="session")
def small_target_folder():
    try:
        return TargetFiles(SMALL_MODEL).fetch()
    except DFlashError as error:
        if os.environ.get("CI") or not isinstance(error.__cause__, LocalEntryNotFoundError):
            raise
        pytest.skip(f"the hub cannot be reached: {error}")


@pytest.fixture(scope="session")
def small_target(small_target_folder):
    """(model, tokenizer), in float32."""
    return load(small_target_folder, False, dtype="float32")[:2]


@pytest.fixture
def target_folder(tmp_path):
    return save_target(tmp_path / "target", "qwen3_5")


@pytest.fixture
def drafter_folder(tmp_path):
    return save_drafter(tmp_path / "drafter")


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with serving_hub(monkeypatch, tmp_path / "hub") as hub:
        yield hub


@pytest.fixture
def lm_studio(monkeypatch, tmp_path):
    """LM Studio's folder of models, not yet made."""
    monkeypatch.setenv("DFLASH2_LM_STUDIO_MODELS", str(tmp_path / "lm-studio"))
    return tmp_path / "lm-studio"


@pytest.fixture
def tiny_kinds(hub, monkeypatch, tmp_path):
    """The model `x/Tiny-1B` has a known drafter of each kind, and has dropped its own head."""
    target = save_target(tmp_path / "model", "qwen3_5", mtp_num_hidden_layers=1)
    hub.repositories = {
        "x/Tiny-1B": target,
        "a/two": save_drafter(tmp_path / "two"),
        "a/spark": save_drafter(tmp_path / "spark", **as_dspark()),
        "a/one": save_drafter(tmp_path / "one", **as_dflash1()),
        "a/head": save_head(tmp_path / "head"),
    }
    kinds = {"a/two": "DFlash 2", "a/spark": "DSpark", "a/one": "DFlash 1", "a/head": "MTP"}
    pair = KnownPair("Tiny-1B", [KnownDrafter(*each) for each in kinds.items()], "llama")
    monkeypatch.setattr(known_pairs, "known_pairs", lambda: [pair])
    return kinds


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
