from contextlib import contextmanager
from functools import partial
from unittest.mock import patch

import mlx.core as mx
import pytest
from mlx_lm.models import qwen3
from mlx_lm.models.cache import CacheList, KVCache

from dflash2_mlx import DFlashError
from dflash2_mlx.drafter.model import Drafter
from dflash2_mlx.loading import capacity
from dflash2_mlx.loading.capacity import Capacity, Footprint, Machine
from dflash2_mlx.loading.target_files import TargetFiles
from dflash2_mlx.target.options import CacheOptions
from dflash2_mlx.target.reading import Chunk
from dflash2_mlx.target.size import CacheSize, cache_size, pass_size
from tests.support import CHECKPOINTS, read_config
from tests.support.tiny import target_config, tiny_target

GB = 10**9


@pytest.fixture(scope="module")
def qwen():
    model = TargetFiles(CHECKPOINTS / "mlx-community--Qwen3.8-27B-4bit").empty_model()
    model.set_dtype(mx.bfloat16)
    return model, None, 262_144


def on_a_mac(working_set, models, *arguments, weights=16 * GB, step=512, **cache_options):
    with (
        patch.object(capacity, "recommended_bytes", lambda: working_set),
        patch.object(capacity, "weight_bytes", lambda *_: weights),
    ):
        options = CacheOptions(**cache_options)
        return Capacity.of(*models, options, *arguments, prefill_step_size=step)


def test_qwens_sizes_come_from_its_graph(qwen):
    size = on_a_mac(100 * GB, qwen).size
    assert size.per_token == 16 * 2 * 4 * 256 * 2
    assert size.fixed == pytest.approx(48 * 48 * 128 * 128 * 4, rel=0.03)


def test_the_context_is_what_fits(qwen):
    small, quantized = on_a_mac(24 * GB, qwen), on_a_mac(24 * GB, qwen, kv_bits=8)
    scores = 24 * 2 * 256 * small.max_context
    assert 23 * GB < 16 * GB + small.bytes_for(small.max_context, 2) + scores < 24 * GB
    assert 60_000 < small.max_context < 0.7 * quantized.max_context
    assert small.bytes_for(small.max_context, 2) <= small.cache_bytes <= small.room
    assert on_a_mac(100 * GB, qwen).max_context == 262_144
    assert on_a_mac(16 * GB, qwen).max_context == 4096


def test_a_chunks_scores_are_counted_up_to_their_limit(qwen):
    passes = pass_size(qwen[0], CacheOptions())
    scores = 24 * 2 * 512 * 100_000  # and two layers may hold theirs at once
    assert 2 * scores < passes.chunk_bytes(Chunk(512), 100_000) < 2.3 * scores
    assert 1.3 * GB < passes.chunk_bytes(Chunk(512, 2**29), 100_000) < 1.5 * GB


@pytest.mark.parametrize("gigabytes", [18, 24, 40])
@pytest.mark.parametrize("step", [100, 512, 2048])
def test_every_chunk_of_the_longest_prompt_fits(qwen, gigabytes, step):
    plan, done = on_a_mac(gigabytes * GB, qwen, step=step), 0
    free = (gigabytes - 16) * GB - plan.room
    assert plan.bytes_for(plan.max_context, 2) <= plan.room
    while done < plan.max_context:
        rows = (chunk := plan.chunk_after(done, step)).rows
        assert min(step, 256) <= rows <= step
        assert rows == step or rows % 32 == 0
        done = min(done + rows, plan.max_context)
        assert plan.pass_size.chunk_bytes(chunk, done) <= free


def test_chunks_shrink_only_where_memory_is_short(qwen):
    tight, enough, ample = (on_a_mac(size * GB, qwen, step=2048) for size in (24, 28, 100))
    last = [plan.chunk_after(plan.max_context - 1, 2048) for plan in (tight, enough, ample)]
    assert 1536 < last[0].rows <= last[1].rows == last[2].rows == 2048
    assert last[0].score_bytes < 0.3 * GB < 2 * GB < last[2].score_bytes
    assert tight.max_context < on_a_mac(24 * GB, qwen, step=64).max_context


def test_a_cache_is_counted_whole_until_it_is_quantized(qwen):
    late = on_a_mac(18 * GB, qwen, kv_bits=4, quantized_kv_start=100_000)
    assert late.max_context == on_a_mac(18 * GB, qwen).max_context


def test_a_growing_layer_is_counted_in_the_bits_that_it_has(qwen):
    plain, packed = (pass_size(qwen[0], CacheOptions(kv_bits=bits)) for bits in (None, 8))
    assert packed.bytes_for(256, 5000) == plain.bytes_for(256, 5000)
    saved = plain.bytes_for(256, 100_000) - packed.bytes_for(256, 100_000)
    assert saved == 2 * 100_000 * 2 * 4 * 256 * (16 - 8.5) / 8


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
    # Each saved point copies the drafter's five layers of full attention too.
    rows = 8192 * 36 + ((40_000 + 512) * 5 if has_drafter else 0)
    assert bounded.size.state_bytes(40_000) == rows * 2 * 8 * 128 * 2
    assert bounded.room >= (3 if has_drafter else 4) * bounded.bytes_for(40_000, 1)
    assert bounded.room >= (7 if has_drafter else 8) * bounded.bytes_for(4000, 2)


def test_the_kv_in_a_list_of_caches_is_counted_as_it_grows():
    model = tiny_target("qwen3")
    plain = cache_size(model, CacheOptions())
    entries = [CacheList(KVCache(), KVCache()) for _ in model.layers]
    for own in zip(*(entry.caches for entry in entries), strict=True):
        model(mx.array([[0]]), cache=own)
    with patch("dflash2_mlx.target.size._shaped_entries", lambda *_: entries):
        listed, passes = cache_size(model, CacheOptions()), pass_size(model, CacheOptions())
    # Each saved point copies all of such a cache.
    assert listed.state_bytes(9000) - listed.state_bytes(1000) == 8000 * 2 * plain.per_token
    assert passes.per_key == plain.per_token // len(entries)


@pytest.fixture(scope="module")
def share(qwen):
    """Makes the footprint of a rank with those parts of Qwen's KV and of its recurrent state."""
    whole = Footprint.of(qwen[0], CacheOptions())

    def of(gigabytes, kv=0.5, state=0.5, raised=None):
        size = CacheSize(int(kv * whole.size.per_token), int(state * whole.size.fixed))
        machine = Machine(int(gigabytes * GB), raised, 16 * 2**30)
        return Footprint(machine, 8 * GB, size, size, whole.passes)

    return of


@contextmanager
def on_ranks(*footprints):
    with (
        patch.object(capacity, "footprints", lambda *_: footprints),
        patch.object(capacity, "weight_bytes", lambda *_: 8 * GB),
    ):
        yield partial(Capacity.of, None, None, 262_144, cache_options=CacheOptions())


def capacity_of(*footprints, **options):
    with on_ranks(*footprints) as plan:
        return plan(**options)


def test_the_smallest_rank_limits_the_context_and_the_chunks(share):
    large, small = share(100), share(12)
    both, alone = capacity_of(large, small), capacity_of(small)
    assert both.max_context == alone.max_context < capacity_of(large).max_context
    assert (both.room, both.cache_bytes) == (alone.room, alone.cache_bytes)
    late = both.max_context - 2048
    assert both.chunk_after(late, 2048) == alone.chunk_after(late, 2048)
    assert both.chunk_after(late, 2048).rows < capacity_of(large).chunk_after(late, 2048).rows


@pytest.mark.parametrize(("kv", "state"), [(0.75, 0.75), (0.5, 0.7), (0.7, 0.5)])
def test_a_full_cache_on_rank_0_fits_a_follower_with_a_larger_share(share, kv, state):
    own, follower = share(14, 1 - kv, 1 - state), share(14, kv, state)
    plan = capacity_of(own, follower, max_context=20_000)
    free = follower.left - plan.followers[0].pass_bytes

    def when_full(tokens, points):
        mine, theirs = (
            tokens * each.size.per_token + points * each.size.fixed for each in (own, follower)
        )
        return plan.room * theirs / mine

    assert 0.99 * free < max(when_full(256, 4), when_full(2000, 2), when_full(20_000, 1)) <= free


def test_the_advice_names_each_rank_that_can_have_more_memory(share):
    with on_ranks(share(100), share(9, raised=12 * 2**30)) as plan:
        context = plan().max_context
        lines = capacity.advice(None, CacheOptions(kv_bits=8), plan, context, None)
        text = "\n".join(lines)
    raised = capacity_of(share(12 * 2**30 / GB)).max_context
    assert f"- `sudo sysctl iogpu.wired_limit_mb=12288` on rank 1 gives about {raised:,} " in text
