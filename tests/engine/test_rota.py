"""Two engines on one thread: their turns, their memory and their GPU are shared."""

import threading
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from unittest.mock import Mock

import mlx.core as mx
import pytest

from dflash2_mlx.engine.job import Failed
from dflash2_mlx.engine.loop import Engine
from dflash2_mlx.engine.rota import Rota
from dflash2_mlx.loading import capacity
from dflash2_mlx.loading.capacity import Capacity
from dflash2_mlx.target.options import CacheOptions
from tests.server.process import wait_until

from .running import Recorded, tiny_decoder
from .test_disk import cold_text
from .test_gpu_errors import WATCHDOG
from .test_room import TOKENS, conversation, wide_decoder
from .test_turns import LONG, Timeline

pytestmark = pytest.mark.usefixtures("probed_once")


@contextmanager
def two_engines(*decoders, monkeypatch=None, conversations=None):
    """With room for so many `conversations` of `TOKENS` tokens between them, or else for plenty."""
    made, rota = Future(), Rota()

    def serve():
        loaded, options = [make() for make in decoders], CacheOptions()
        alone = [Capacity.of(each.model, each.drafter, TOKENS + 50, options) for each in loaded]
        if conversations:
            room = int(conversations * alone[0].bytes_for(TOKENS, 2))
            fixed = sum(each.fixed_bytes for each in alone)
            monkeypatch.setattr(capacity, "recommended_bytes", lambda: fixed + room)
        pairs = zip(loaded, alone, strict=True)
        engines = [Engine(decoder, options, own, 8, 8, rota=rota) for decoder, own in pairs]
        with ExitStack() as stack:
            for engine in engines:
                stack.enter_context(engine.running())
            made.set_result(engines)
            while not engines[0].is_stopping:
                rota.turn()
        mx.clear_streams()  # or the process can abort as it exits

    (thread := threading.Thread(target=serve, daemon=True)).start()
    engines = made.result(60)
    try:
        yield engines
    finally:
        engines[0].stop()
        thread.join(60)


def test_another_models_short_job_runs_in_the_pauses_of_a_chunk(monkeypatch):
    timeline = Timeline(monkeypatch)
    long, short = Recorded(LONG, max_tokens=4), Recorded([1, 2], max_tokens=3, block_size=1)
    with two_engines(tiny_decoder, lambda: tiny_decoder("qwen3")) as (first, second):
        timeline.run(first, long, then=lambda: second.submit([short.job]))
        long.wait()
    assert timeline.events.startswith("LrsssLLLs")
    assert (long.tokens, short.tokens) == (cold_text(long, "qwen3_5"), cold_text(short, "qwen3"))


def test_a_gpu_error_fails_the_replies_of_both():
    def processor(tokens, logits):
        if len(tokens) > 4:
            raise RuntimeError(WATCHDOG)
        return logits

    with two_engines(tiny_decoder, tiny_decoder) as (first, second):
        second.submit([(other := Recorded([2], max_tokens=10**6)).job])
        wait_until(lambda: other.blocks)
        Recorded([1], processors=[processor]).on(first)
        assert isinstance(other.wait().updates[-1], Failed)
        assert len(Recorded([2]).on(second).tokens) == 12


def test_a_job_evicts_the_other_models_cache(monkeypatch):
    sharing = {"monkeypatch": monkeypatch, "conversations": 1.6}
    with two_engines(wide_decoder, wide_decoder, **sharing) as (first, second):
        conversation(0).on(first)
        wait_until(lambda: first.status().cache_bytes)
        held = []
        conversation(1, on_update=lambda _: held.append(first.status().cache_bytes)).on(second)
    assert held[-1] == 0


def test_a_long_prompt_waits_for_the_other_models_reply_and_is_not_overtaken(monkeypatch):
    sharing = {"monkeypatch": monkeypatch, "conversations": 1.6}
    reply, long, late = conversation(0, max_tokens=10**6), conversation(1), Recorded([1, 2])
    late.job.settings = conversation(0).job.settings
    with two_engines(wide_decoder, wide_decoder, **sharing) as (first, second):
        first.submit([reply.job])
        wait_until(lambda: reply.blocks)
        second.submit([long.job])
        first.submit([late.job])
        cycles = len(reply.blocks)
        wait_until(lambda: len(reply.blocks) > cycles + 3)
        assert not long.updates and not late.updates
        reply.job.cancel()
        assert long.wait().tokens and late.wait().tokens


def test_no_model_learns_right_after_a_reply_that_took_one_turn(monkeypatch):
    now, learner = [0], Mock()
    monkeypatch.setattr("dflash2_mlx.engine.rota.perf_counter", lambda: now[0])
    decoder, options, rota = tiny_decoder(), CacheOptions(), Rota()
    own = Capacity.of(decoder.model, decoder.drafter, 50, options)
    answering = Engine(decoder, options, own, 8, 8, rota=rota)
    with (
        answering.running(),
        Engine(decoder, options, own, 8, 8, None, None, learner, rota).running(),
    ):
        answering.submit([Recorded([1, 2], max_tokens=1).job])
        while not answering.is_idle:
            now[0] += 10
            rota.turn()
        assert not learner.step.called
        now[0] += 10
        rota.turn()
        assert learner.step.called


def test_the_caches_of_both_share_what_the_jobs_leave(monkeypatch):
    sharing = {"monkeypatch": monkeypatch, "conversations": 1.6}
    with two_engines(wide_decoder, wide_decoder, **sharing) as (first, second):
        offers = []
        for engine in first, second:
            monkeypatch.setattr(engine, "shrink_cache", lambda room: offers.append(room) or 1000)
        wait_until(lambda: {first.capacity.room, first.capacity.room - 1000} <= set(offers), 5)
