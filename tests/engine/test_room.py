"""Memory is taken only once it is free, on an engine whose room is short."""

from contextlib import contextmanager

import mlx.core as mx
import pytest

from dflash2_mlx.decoding.decoder import Decoder
from dflash2_mlx.engine import prefix_cache
from dflash2_mlx.loading.capacity import Capacity
from dflash2_mlx.target.options import CacheOptions
from tests.server.process import wait_until
from tests.support.tiny import random_prompt, tiny_target

from .running import Recorded, running
from .test_disk import ROOMY, held
from .test_turns import LONG, Timeline

pytestmark = pytest.mark.usefixtures("probed_once")

TOKENS = 600


def wide_decoder():
    return Decoder(tiny_target("qwen3", num_key_value_heads=4))


def conversation(seed, **settings):
    settings = {"max_tokens": 1, "block_size": 1} | settings
    return Recorded(random_prompt(TOKENS, seed), (20, TOKENS - 1), **settings)


@pytest.fixture
def cramped(tmp_path, monkeypatch):
    """Starts an engine with a disk and with room for so many conversations. It waits for a write
    however long that takes."""
    monkeypatch.setattr(prefix_cache, "monotonic", lambda: 1.0)
    one = Capacity.of(wide_decoder().model, None, 8192, CacheOptions()).bytes_for(TOKENS, 2)

    @contextmanager
    def start(conversations):
        room, disk = int(conversations * one), (tmp_path / "prefixes", ROOMY)
        with running(wide_decoder, disk=disk, room=room, cache_bytes=room) as engine:
            yield engine, one

    return start


def test_a_point_is_not_read_back_until_the_conversation_that_makes_way_is_written(
    cramped, monkeypatch
):
    with cramped(1.2) as (engine, _):
        conversation(0).on(engine)
    with cramped(1.2) as (engine, one):
        with held(monkeypatch, "write") as began:
            conversation(1).on(engine)
            wait_until(lambda: engine.status().cache_bytes)
            before = mx.get_active_memory()
            engine.submit([(restored := conversation(0)).job])
            assert began.wait(60)
            engine._archive._reader.submit(lambda: None).result()  # after any read that has begun
            assert mx.get_active_memory() - before < 0.05 * one
        assert restored.wait().cached == TOKENS - 1


def test_a_fork_does_not_make_a_reply_copy_its_kv_while_a_write_holds_the_room(
    cramped, monkeypatch
):
    def after_some_cycles():
        cycles = len(reply.blocks)
        wait_until(lambda: len(reply.blocks) > cycles + 3)
        return mx.get_active_memory()

    reply = conversation(0, max_tokens=5000)
    fork = Recorded([*reply.job.prompt.tokens[:20], 1, 2], max_tokens=1, block_size=1)
    with cramped(2.2) as (engine, one):
        with held(monkeypatch, "write") as began:
            conversation(1).on(engine)
            engine.submit([reply.job])
            before = after_some_cycles()
            engine.submit([fork.job])
            assert began.wait(60)
            assert after_some_cycles() - before < 0.4 * one
        assert fork.wait().cached == 20


def test_a_reply_that_ends_inside_a_chunks_pause_is_let_go_at_once(monkeypatch):
    def note_held_caches(recorded):
        if len(recorded.updates) == 2:
            caches.append((len(engine._decoder.target._caches), len(engine.live)))

    def while_reading(decoder, *args):
        if len(args) == 3 and not reply.job.cancelled:
            reply.job.cancel()
            engine.submit([short.job])
        read(decoder, *args)

    Timeline(monkeypatch)
    caches, read = [], Decoder.read
    monkeypatch.setattr(Decoder, "read", while_reading)
    reply = Recorded([1], max_tokens=5000, block_size=1)
    short = Recorded([2, 3], max_tokens=1, block_size=1, on_update=note_held_caches)
    with running(cache_bytes=0) as engine:
        engine.submit([reply.job, (long := Recorded(LONG, max_tokens=1)).job])
        long.wait()
    assert caches == [(2, 2)]
