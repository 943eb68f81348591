"""The wired limit, on a pretended Mac."""

import mlx.core as mx
import pytest

from dflash2_mlx import load, stream_generate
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
