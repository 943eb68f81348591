from pathlib import Path
from unittest.mock import patch

import mlx.core as mx
import pytest

from dflash2_mlx import DFlashError
from dflash2_mlx.engine import capacity
from dflash2_mlx.engine.capacity import Capacity
from dflash2_mlx.loading.load import Loaded
from dflash2_mlx.loading.target_files import empty_target
from dflash2_mlx.system.hub import Repository
from dflash2_mlx.target.caches.options import CacheOptions
from tests.support import CHECKPOINTS

GB = 10**9


@pytest.fixture(scope="module")
def qwen():
    model = empty_target(Repository(CHECKPOINTS / "mlx-community--Qwen3.8-27B-4bit"))
    model.set_dtype(mx.bfloat16)
    return Loaded(model, None, None, Path(), 262_144)


def on_a_mac(working_set, loaded, *arguments, **cache_options):
    with (
        patch.object(capacity, "recommended_bytes", lambda: working_set),
        patch.object(capacity, "weight_bytes", lambda *_: 16 * GB),
    ):
        return Capacity.of(loaded, CacheOptions(**cache_options), *arguments)


def test_qwens_sizes_come_from_its_graph(qwen):
    size = on_a_mac(100 * GB, qwen).size
    assert size.per_token == 16 * 2 * 4 * 256 * 2
    assert size.fixed == pytest.approx(48 * 48 * 128 * 128 * 4, rel=0.03)


def test_the_context_is_what_fits(qwen):
    small, quantized = on_a_mac(24 * GB, qwen), on_a_mac(24 * GB, qwen, kv_bits=8)
    assert 16 * GB + small.bytes_for(small.max_context, 2) < 22 * GB
    assert 60_000 < small.max_context < 0.7 * quantized.max_context
    assert small.bytes_for(small.max_context, 2) <= small.cache_bytes <= small.room
    assert on_a_mac(100 * GB, qwen).max_context == 262_144
    assert on_a_mac(16 * GB, qwen).max_context == 4096


def test_asking_for_more(qwen):
    with pytest.warns(RuntimeWarning, match="fit in memory"):
        assert on_a_mac(24 * GB, qwen, 200_000).max_context == 200_000
    with pytest.raises(DFlashError, match="262,144"):
        on_a_mac(24 * GB, qwen, 300_000)
