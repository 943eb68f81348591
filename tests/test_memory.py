"""The wired limit and the buffer cache, on a pretended Mac."""

from pathlib import Path

import mlx.core as mx
import pytest

import dflash2_mlx
from dflash2_mlx import generate, load, stream_generate
from dflash2_mlx.decoding import decoder
from dflash2_mlx.system import memory
from tests.support.tiny import tiny_drafter, tiny_target, tiny_tokenizer


def test_the_limit_holds_until_the_last_generation_ends(monkeypatch):
    limits = [7]
    monkeypatch.setattr(mx, "device_info", lambda: {"max_recommended_working_set_size": 10**9})
    monkeypatch.setattr(mx, "set_wired_limit", lambda limit: limits.append(limit) or limits[-2])
    model, drafter = tiny_target(), tiny_drafter()
    first, second = (stream_generate(model, tiny_tokenizer(), [1], 9, drafter) for _ in range(2))
    next(first)
    next(second)
    list(first)
    assert limits == [7, 10**9]
    second.close()
    assert limits == [7, 10**9, 7]


def test_the_warning_counts_the_drafter(monkeypatch, target_folder, drafter_folder, recwarn):
    room = int(memory.weight_bytes(tiny_target("qwen3_5")) / 0.89)
    monkeypatch.setattr(memory, "recommended_bytes", lambda: room)
    load(target_folder)
    assert not [warning for warning in recwarn if "working set" in str(warning.message)]
    with pytest.warns(RuntimeWarning, match="recommended working set"):
        load(target_folder, drafter_folder)


@pytest.mark.parametrize(("flags", "expected"), [(["--no-wired-limit"], []), ([], [10**9, 0])])
def test_a_flag_leaves_the_limit_alone(monkeypatch, dflash2, target_folder, flags, expected):
    limits = []
    monkeypatch.setattr(memory, "recommended_bytes", lambda: 10**9)
    monkeypatch.setattr(memory.wired_limit, "is_left_alone", False)
    monkeypatch.setattr(mx, "set_wired_limit", lambda limit: limits.append(limit) or 0)
    model = ["--model", str(target_folder), "--no-draft"]
    assert dflash2("generate", *model, "-p", "hi", "-m", "2", *flags)[0] == 0
    assert limits == expected


@pytest.mark.parametrize(("share", "times"), [(0.05, 0), (0.1, 3 + 2)])
def test_buffers_are_freed_only_when_they_pile_up_and_the_device_is_idle(monkeypatch, share, times):
    calls = []
    monkeypatch.setattr(memory, "recommended_bytes", lambda: None)
    monkeypatch.setattr(decoder, "_TRIM_EVERY", 4)
    monkeypatch.setattr(mx, "get_cache_memory", lambda: share * memory.installed_bytes())
    monkeypatch.setattr(mx, "synchronize", lambda: calls.append("wait"))
    monkeypatch.setattr(mx, "clear_cache", lambda: calls.append("free"))
    generate(tiny_target(), tiny_tokenizer(), [1, 2, 3, 4], max_tokens=8, prefill_step_size=1)
    assert calls == ["wait", "free"] * times


def test_buffers_are_freed_in_one_place():
    package = Path(dflash2_mlx.__file__).parent
    files = [path for top in (".", "server", "tools") for path in (package / top).rglob("*.py")]
    assert {path.name for path in files if "mx.clear_cache" in path.read_text()} == {"memory.py"}
