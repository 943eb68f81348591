from unittest.mock import patch

import mlx.core as mx
import pytest
from mlx_lm.models import qwen3

from dflash2_mlx import DFlashError
from dflash2_mlx.drafter.model import Drafter
from dflash2_mlx.engine import capacity
from dflash2_mlx.engine.capacity import Capacity
from dflash2_mlx.loading.target_files import TargetFiles
from dflash2_mlx.target.caches.options import CacheOptions
from tests.support import CHECKPOINTS, read_config
from tests.support.tiny import target_config

GB = 10**9


@pytest.fixture(scope="module")
def qwen():
    model = TargetFiles(CHECKPOINTS / "mlx-community--Qwen3.8-27B-4bit").empty_model()
    model.set_dtype(mx.bfloat16)
    return model, None, 262_144


def on_a_mac(working_set, models, *arguments, weights=16 * GB, **cache_options):
    with (
        patch.object(capacity, "recommended_bytes", lambda: working_set),
        patch.object(capacity, "weight_bytes", lambda *_: weights),
    ):
        return Capacity.of(*models, CacheOptions(**cache_options), *arguments)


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


@pytest.mark.parametrize("has_drafter", [False, True])
def test_a_bounded_cache_leaves_the_context_whole_and_room_for_several(has_drafter):
    qwen3_4b = {"num_hidden_layers": 36, "num_attention_heads": 32, "num_key_value_heads": 8}
    model = qwen3.Model(qwen3.ModelArgs.from_dict(target_config("qwen3", **qwen3_4b, head_dim=128)))
    drafter = Drafter(
        read_config(CHECKPOINTS / "z-lab--Qwen3-4B-DFlash-b16/config.reconstructed.json")
    )
    for module in (model, drafter):
        module.set_dtype(mx.bfloat16)
    models = (model, drafter if has_drafter else None, 40_960)
    bounded = on_a_mac(24 * GB, models, weights=3 * GB, max_kv_size=8192)
    assert bounded.max_context == 40_960
    assert bounded.size.state_bytes(40_000) == 8192 * 36 * 2 * 8 * 128 * 2
    assert bounded.room >= 4 * bounded.bytes_for(40_000, 1)
    assert bounded.room >= 8 * bounded.bytes_for(4000, 2)
