"""What the commands do for a Mac, on a pretended one."""

import os
import re
import subprocess
import sys
from functools import partial
from pathlib import Path
from unittest.mock import patch

import mlx.core as mx
import pytest

from dflash2_mlx import loaded
from dflash2_mlx.loading import capacity
from dflash2_mlx.loading.capacity import Capacity
from dflash2_mlx.loading.target_files import TargetFiles
from dflash2_mlx.system import memory
from dflash2_mlx.target.options import CacheOptions
from dflash2_mlx.target.target import Target
from tests.server.assembled import served_with
from tests.support import CHECKPOINTS
from tests.support.tiny import save_target, tiny_target

pytestmark = pytest.mark.usefixtures("probed_once")

GIB = 2**30
INTERVAL = "MLX_METAL_RESIDENCY_REFRESH_INTERVAL_MS"
WATCHDOG = "AGX_RELAX_CDM_CTXSTORE_TIMEOUT"
# Stops where the command's module would be imported, and prints what C code would read there.
UP_TO_THE_COMMAND = f"""
import ctypes, sys
from dflash2_mlx.cli import main

def report(*_):
    getenv = ctypes.CDLL(None).getenv
    getenv.restype = ctypes.c_char_p
    print(getenv(b"{INTERVAL}"), getenv(b"{WATCHDOG}"), "mlx.core" in sys.modules)
    sys.exit()

main.import_module = report
main.main()
"""


@pytest.mark.parametrize(
    ("command", "own", "expected"),
    [
        ("serve", None, b"1000"),
        ("chat", None, b"1000"),
        ("launch codex", None, b"1000"),
        ("serve", "0", b"0"),
        ("generate -p hi", None, None),
    ],
)
def test_the_watchdog_is_relaxed_and_waiting_commands_keep_the_weights_pinned(
    command, own, expected
):
    env = {name: value for name, value in os.environ.items() if name not in (INTERVAL, WATCHDOG)}
    env |= {INTERVAL: own, WATCHDOG: own} if own else {}
    python = [sys.executable, "-c", UP_TO_THE_COMMAND, *command.split()]
    result = subprocess.run(python, env=env, capture_output=True, text=True, check=True)
    assert result.stdout == f"{expected} b'{own or 1}' False\n"


@pytest.mark.parametrize(
    ("chip", "stored", "flags", "times"),
    [
        ("Apple M1", mx.bfloat16, [], 1),
        ("Apple M2 Max", mx.bfloat16, [], 1),
        ("Apple M3 Pro", mx.bfloat16, [], 0),
        ("Apple M10", mx.bfloat16, [], 0),
        ("Apple M1", mx.float16, [], 0),
        ("Apple M1", mx.bfloat16, ["--dtype", "bfloat16"], 0),
    ],
)
def test_float16_is_suggested_on_m1_and_m2(
    dflash2, monkeypatch, target_folder, chip, stored, flags, times
):
    open_models = loaded.open_models

    def as_stored(*args, **options):  # a CPU would widen the model to float32
        return open_models(*args, **options | {"dtype": str(stored).removeprefix("mlx.core.")})

    info = mx.device_info() | {"device_name": chip}
    monkeypatch.setattr(mx, "device_info", lambda: info)
    monkeypatch.setattr(loaded, "open_models", as_stored)
    flags = ["--model", target_folder, "--no-draft", "-m", 1, *flags]
    code, _, err = dflash2("chat", *flags, stdin=b"a\nb\n")
    assert (code, err.count("--dtype float16")) == (0, times)


@pytest.fixture(scope="module")
def qwen():
    model = TargetFiles(CHECKPOINTS / "mlx-community--Qwen3.8-27B-4bit").empty_model()
    model.set_dtype(mx.bfloat16)
    return model


@pytest.fixture
def advice(monkeypatch):
    """Gives the context and the advice on a Mac of 24 GB, with 16 GB of weights."""
    monkeypatch.setattr(capacity, "weight_bytes", lambda *_: 16 * 10**9)
    for module in (memory, capacity):
        monkeypatch.setattr(module, "installed_bytes", lambda: 24 * GIB)

    def run(model, working_set, limit=262_144, **options):
        for module in (memory, capacity):
            monkeypatch.setattr(module, "recommended_bytes", lambda: working_set)
        caching = CacheOptions(**options)
        plan = partial(Capacity.of, model, None, limit, cache_options=caching)
        context = plan().max_context
        return context, "\n".join(capacity.advice(model, caching, plan, context, limit))

    return run


def test_each_remedy_gives_the_context_that_it_promises(advice, qwen):
    context, text = advice(qwen, 17 * GIB)
    assert f"limits the context to {context:,} tokens" in text
    megabytes = int(re.search(r"iogpu\.wired_limit_mb=(\d+)", text)[1])
    raised, nothing = advice(qwen, megabytes * 2**20)
    assert (megabytes, nothing) == (20 * 1024, "")
    assert f"gives about {raised:,} tokens, once" in text and "leaves 4 GB" in text
    quantized, rest = advice(qwen, 17 * GIB, kv_bits=8)
    assert f"--kv-bits 8 gives about {quantized:,} tokens. It rounds the cache" in text
    assert "wired_limit_mb" in rest and "--kv-bits" not in rest


def test_no_remedy_is_offered_that_cannot_work(advice, qwen):
    assert advice(qwen, 17 * GIB, limit=8192) == (8192, "")
    assert "wired_limit_mb" not in advice(qwen, 16 * GIB - 10**9, kv_bits=8, limit=4200)[1]
    _, text = advice(tiny_target("llama"), 14 * GIB)  # its sliding layers cannot be quantized
    assert "smaller model" in text and "--kv-bits" not in text


@pytest.mark.parametrize(("flags", "is_said"), [([], True), (["--max-context", "4096"], False)])
def test_the_server_advises_unless_the_context_was_chosen(
    monkeypatch, capsys, target_folder, flags, is_said
):
    monkeypatch.setattr(capacity, "recommended_bytes", lambda: 1)
    served = served_with("--model", target_folder, "--prefill-step-size", 100, *flags)
    assert ("limits the context to 4,096 tokens" in capsys.readouterr().err) == is_said
    plan = served.engine.capacity
    paused = 100 * plan.pass_size.paused_per_row
    assert plan.pass_bytes == plan.pass_size.bytes_for(100, 4096) + paused


@pytest.mark.parametrize("command", ["generate", "chat"])
def test_a_lone_prompt_is_read_in_chunks_that_fit(monkeypatch, dflash2, tmp_path, command):
    folder, text = save_target(tmp_path / "target"), "a" * 600
    flags = ["--prompt", text] if command == "generate" else []

    def largest_chunk():
        with patch.object(Target, "read", autospec=True, side_effect=Target.read) as reads:
            ran = dflash2(
                command, "--model", folder, "--no-draft", "-m", 1, *flags, stdin=text.encode()
            )
        assert ran[0] == 0
        return max(len(call.args[2]) for call in reads.call_args_list)

    assert largest_chunk() > 600
    monkeypatch.setattr(capacity, "recommended_bytes", lambda: 1)
    assert largest_chunk() < 600


def test_the_workflows_summary_has_the_output_and_the_failure(tmp_path):
    script = Path(__file__).parents[2] / ".github/summarize"
    env = os.environ | {"GITHUB_STEP_SUMMARY": str(tmp_path / "summary")}
    command = [script, "sh", "-c", "echo table; echo note >&2; exit 3"]
    assert subprocess.run(command, env=env, capture_output=True).returncode == 3
    summary = (tmp_path / "summary").read_text()
    assert "```text\ntable\nnote\n" in summary and "exit code 3" in summary
