import time
from unittest.mock import patch

import mlx.core as mx
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dflash2_mlx.decoding.decoder import Decoder
from dflash2_mlx.decoding.prefix import Prefix
from dflash2_mlx.drafter.lattice import Lattice
from dflash2_mlx.overlap import common_length
from dflash2_mlx.target.options import CacheOptions
from tests.engine.running import Recorded, running
from tests.support.scripted import plain_reply, tokens_of
from tests.support.soak import sized
from tests.support.tiny import CACHE_KINDS, random_prompt, shallow_pair, tiny_target

pytestmark = pytest.mark.usefixtures("probed_once")

SYSTEM, FIRST, SECOND, OPENING = (random_prompt(n, n) for n in (30, 41, 22, 3))


def turn(*parts, **settings):
    """A chat's prompt, saved after the system turn and before the reply's opening."""
    closed = [token for part in (SYSTEM, *parts) for token in part]
    return Recorded(closed + OPENING, (len(SYSTEM), len(closed)), **settings)


def with_lattices(recorded, engine):
    """The drafter's scores show its whole state; a random one's acceptance would show nothing."""
    real, scores = Lattice.drawn, []

    def recording(lattice, draw):
        scores.append(np.sort(np.array(lattice.scores), axis=None))
        return real(lattice, draw)

    with patch.object(Lattice, "drawn", recording):
        return recorded.on(engine), np.concatenate(scores)


@pytest.mark.parametrize("family", sized(CACHE_KINDS, soak=[*CACHE_KINDS, "muse_glimmer"]))
def test_a_cached_turn_equals_a_cold_one_in_text_and_drafts(family):
    count = sized(4, soak=12)
    options = {"prefill_step_size": 16, "top_logprobs": 0, "max_tokens": count}
    with running(family) as engine, running(family, cache_bytes=0) as cold_engine:
        reply = turn(FIRST, **options).on(engine).tokens
        history = len(SYSTEM + FIRST)
        for parts, cached in [
            ((FIRST, OPENING, reply, SECOND), history + len(OPENING + reply) - 1),
            # Side requests, so short that the drafter's window reaches into what was saved.
            ((SECOND[:4],), len(SYSTEM)),
            ((SECOND[-4:],), len(SYSTEM)),
            ((FIRST, SECOND), history),  # the reply is rendered differently
            ((FIRST, SECOND), history + len(SECOND)),  # the same again
            ((FIRST, OPENING, reply, SECOND, FIRST), history + len(OPENING + reply + SECOND)),
        ]:
            warm, warm_scores = with_lattices(turn(*parts, **options), engine)
            cold = Recorded(warm.job.prompt.tokens, **options)
            cold, cold_scores = with_lattices(cold, cold_engine)
            assert (warm.cached, cold.cached) == (cached, 0)
            assert warm.tokens == tokens_of(
                plain_reply(tiny_target(family), warm.job.prompt.tokens, count)
            )
            logprobs = ([token.logprob for token in each.emitted] for each in (warm, cold))
            np.testing.assert_allclose(*logprobs, atol=2e-4)
            np.testing.assert_allclose(warm_scores, cold_scores, atol=2e-3)


def test_a_fork_works_on_a_quantized_cache():
    options = CacheOptions(kv_bits=8, kv_group_size=32, quantized_kv_start=0)
    with running("qwen3", cache_options=options) as engine:
        first, side, again = (turn(part).on(engine) for part in (FIRST, SECOND, FIRST))
    assert (side.cached, again.cached) == (len(SYSTEM), len(SYSTEM + FIRST))
    assert again.tokens == first.tokens


def test_bare_prompts_are_saved_where_they_were_seen_to_diverge():
    shared = random_prompt(100)
    with running() as engine:
        jobs = [Recorded(shared + end).on(engine) for end in (FIRST, SECOND, SYSTEM)]
    assert [job.cached for job in jobs] == [0, 0, 100]


def test_choices_share_one_prefill():
    jobs = [turn(FIRST, prefill_step_size=8) for _ in range(3)]
    with running() as engine:
        engine.submit([each.job for each in jobs])
        assert [each.wait().cached for each in jobs] == [0, *[len(SYSTEM + FIRST)] * 2]
    assert jobs[0].tokens == jobs[1].tokens == jobs[2].tokens


def test_a_cancelled_prefill_stops_at_the_next_chunk_and_is_kept():
    prompt, real = random_prompt(200), Prefix.extend
    left = Recorded(prompt, prefill_step_size=32)

    def extend(self, *chunk):
        real(self, *chunk)
        if len(self.tokens) == 64:
            left.job.cancel()

    retry = Recorded(prompt)
    with running(max_live=1) as engine, patch.object(Prefix, "extend", extend):
        engine.submit([left.job, retry.job])
        assert retry.wait().cached == 64
    assert not left.blocks
    assert retry.tokens == tokens_of(plain_reply(tiny_target("qwen3_5"), prompt, 12))


def held_after(engine, jobs):
    for job in jobs:
        job.on(engine)
    engine.stop()
    while engine.is_running:
        time.sleep(0.001)
    return engine.status().cache_bytes


def test_the_least_recently_used_goes_first():
    a, b, c = (random_prompt(40, seed) for seed in range(3))
    with running() as engine:
        budget = int(2.5 * held_after(engine, [Recorded(a)]))
    jobs = [Recorded(prompt) for prompt in (a, b, a, c, a, b)]
    with running(cache_bytes=budget) as engine:
        assert 0 < held_after(engine, jobs) <= budget
    assert [job.cached for job in jobs] == [0, 0, 39, 0, 39, 0]


@pytest.mark.parametrize(("side_requests", "survives"), [(4, True), (34, False)])
def test_small_side_requests_do_not_push_out_a_recent_conversation(side_requests, survives):
    long = random_prompt(600)
    with running() as engine:
        budget = int(1.2 * held_after(engine, [turn(long, max_tokens=1)]))
    with running(cache_bytes=budget) as engine:
        turn(long, max_tokens=1).on(engine)
        for seed in range(side_requests):
            Recorded(random_prompt(20, seed), max_tokens=1).on(engine)
        assert (turn(long, SECOND, max_tokens=1).on(engine).cached > 600) == survives


def test_points_stay_spread_out_and_the_system_turns_is_kept():
    parts = [random_prompt(40, seed) for seed in range(20)]
    with running("qwen3") as engine:
        for count in range(1, 21):
            turn(*parts[:count], max_tokens=1).on(engine)
        assert turn(*parts[:12], SECOND).on(engine).cached > 7 * 40
        assert turn(SECOND).on(engine).cached == len(SYSTEM)


def test_a_prompt_beyond_the_budget_leaves_the_others():
    short = random_prompt(40)
    with running("qwen3") as engine:
        budget = int(1.5 * held_after(engine, [Recorded(short)]))
    with running("qwen3", cache_bytes=budget) as engine:
        jobs = [Recorded(prompt).on(engine) for prompt in (short, random_prompt(900, 1), short)]
    assert jobs[-1].cached == 39


def test_the_turns_of_a_conversation_share_their_attention_kv():
    parts, kv_bytes = [random_prompt(2500)], 2500 * 4 * 2 * 2 * 32 * 4
    with running("qwen3") as engine:
        turn(*parts).on(engine)
        before = mx.get_active_memory()
        for _ in range(8):
            parts.append(OPENING[::-1])
            assert turn(*parts, max_tokens=sized(4, soak=12)).on(engine).cached > 2500
        assert mx.get_active_memory() - before < 0.6 * kv_bytes


@given(*[st.lists(st.integers(0, 1), max_size=20)] * 3)
def test_common_length(shared, a, b):
    a, b = shared + a, shared + b
    length = common_length(a, b)
    assert a[:length] == b[:length]
    assert length == min(len(a), len(b)) or a[length] != b[length]


@pytest.mark.parametrize("length", [1500, 1535])
def test_a_long_system_turn_whose_end_changed_is_mostly_cached(length):
    system = random_prompt(length)
    first, second = (
        Recorded([*system[:-1], last, *FIRST], (length, length + 38), max_tokens=3)
        for last in (256, 257)
    )
    with running(lambda: Decoder(*shallow_pair("qwen3_5"))) as engine:
        first.on(engine)
        assert length - 512 <= second.on(engine).cached < length
    assert second.tokens == tokens_of(
        plain_reply(shallow_pair("qwen3_5")[0], second.job.prompt.tokens, 3)
    )


def test_a_long_last_message_has_points_near_its_end_and_before():
    message = random_prompt(3600)
    with running(lambda: Decoder(*shallow_pair("qwen3"))) as engine:
        turn(message, max_tokens=1).on(engine)
        changed = [turn(message[:at], max_tokens=1).on(engine).cached for at in (3590, 2500, 1400)]
    assert changed == [3328, 2304, 1280]
