import os
import re
import threading
import time
from unittest.mock import patch

import numpy as np
import pytest

from dflash2_mlx import make_logits_processors, make_sampler, stream_generate
from dflash2_mlx.decoding.decoder import Decoder
from dflash2_mlx.decoding.prefix import Prefix
from dflash2_mlx.engine import loop
from dflash2_mlx.engine.job import Busy, Decoded, Failed, Stopping
from dflash2_mlx.sampling.processors import reply_penalties
from dflash2_mlx.target.caches import SPARE_ROWS
from dflash2_mlx.target.size import CacheSize, PassSize
from dflash2_mlx.target.target import Target
from tests.engine.running import Recorded, running
from tests.server.process import wait_until
from tests.support.peaks import measured_peak
from tests.support.scripted import Scripted, plain_reply, tokens_of
from tests.support.tiny import CACHE_KINDS, random_prompt, tiny_drafter, tiny_target, tiny_tokenizer

pytestmark = pytest.mark.usefixtures("probed_once")

PROMPT = random_prompt(20)


@pytest.mark.parametrize("family", CACHE_KINDS)
def test_each_of_several_gives_the_text_it_gives_alone(family):
    options = [
        {"sampler": make_sampler(1.0, top_k=20, seed=1), "block_size": "auto"},
        {"sampler": make_sampler(1.0, seed=2), "block_size": 1},
        {"processors": make_logits_processors({5: 3.0}, 1.5)},  # made on another thread
        {"block_size": 6, "proposal": "tree"},
    ]
    jobs = [
        Recorded(PROMPT + random_prompt(n * 9, n), exact=False, **each)
        for n, each in enumerate(options)
    ]
    with running(family) as engine:
        engine.submit([each.job for each in jobs])
        for each in jobs:
            prompt, settings = each.job.prompt.tokens, each.job.settings
            same = {"sampler": settings.sampler, "logits_processors": settings.processors}
            alone = stream_generate(tiny_target(family), tiny_tokenizer(), prompt, 12, **same)
            assert each.wait().tokens == tokens_of(alone)


def test_chunks_shrink_as_the_prompt_grows():
    prompt, scores_only = random_prompt(257), PassSize(1, 0, 0, None)
    reading = patch.object(Target, "read", autospec=True, side_effect=Target.read)
    with running("qwen3", pass_size=scores_only, pass_bytes=22_000) as engine, reading as reads:
        reply = Recorded(prompt, prefill_step_size=128).on(engine)
    assert [len(call.args[2]) for call in reads.call_args_list] == [96, 64, 32, 32, 32]
    assert reply.tokens == tokens_of(stream_generate(tiny_target(), tiny_tokenizer(), prompt, 12))


# A point is saved after 768 tokens.
@pytest.mark.parametrize(("others", "chunks"), [(0, [768, 332]), (1, [512, 256, 332])])
def test_chunks_are_large_unless_another_job_waits_for_them(others, chunks):
    jobs = [Recorded([1], max_tokens=5000) for _ in range(others)]
    jobs.append(Recorded(random_prompt(1101), max_tokens=1))
    reading = patch.object(Target, "read", autospec=True, side_effect=Target.read)
    with running("qwen3") as engine, reading as reads:
        engine.submit([each.job for each in jobs])
        jobs[-1].wait()
    assert [len(call.args[2]) for call in reads.call_args_list] == chunks


def test_choices_share_each_cycle_and_a_failure_ends_one_request_alone():
    def broken(tokens, logits):
        return logits if len(tokens) < len(PROMPT) + 3 else 1 / 0

    jobs = [Recorded(PROMPT, sampler=make_sampler(1.0, seed=seed)) for seed in range(3)]
    bad_processor = Recorded(PROMPT, processors=[broken])
    bad_listener = Recorded(PROMPT, on_update=lambda me: len(me.updates) == 3 and 1 / 0)
    everyone = [bad_processor, *jobs, bad_listener]
    step = patch.object(Decoder, "step", autospec=True, side_effect=Decoder.step)
    with running() as engine, step as steps:
        engine.submit([each.job for each in everyone])
        for each in everyone:
            each.wait()
        sizes = [len(call.args[1]) for call in steps.call_args_list]
        for each in jobs:
            assert (
                each.tokens == Recorded(PROMPT, sampler=each.job.settings.sampler).on(engine).tokens
            )
    assert max(sizes) == 5
    assert len(sizes) < 20
    assert [type(each.updates[-1]) for each in (bad_processor, bad_listener)] == [Failed] * 2


def test_tokens_are_reported_while_the_device_verifies_the_next():
    events, real = [], {name: getattr(Decoder, name) for name in ("verify", "commit")}

    def logged(name):
        return lambda *arguments: events.append(name) or real[name](*arguments)

    with patch.multiple(Decoder, verify=logged("verify"), commit=logged("commit")), running() as e:
        Recorded(PROMPT, on_update=lambda _: events.append("report"), max_tokens=6).on(e)
    # The first token and the last are not kept waiting.
    assert re.fullmatch("rvcrvc(vrc)+r", "".join(event[0] for event in events))


def test_no_tokens_are_kept_waiting_for_another_jobs_chunk(monkeypatch):
    reply, waiting, real = Recorded([1], max_tokens=5000), [], Decoder.read

    def read(decoder, sequence, most):
        waiting.append(engine.live[0].sequence.generated - len(reply.tokens))
        real(decoder, sequence, most)

    monkeypatch.setattr(Decoder, "read", read)
    with running() as engine:
        engine.submit([reply.job])
        wait_until(lambda: len(reply.blocks) > 2)
        Recorded(random_prompt(81), prefill_step_size=8, max_tokens=1).on(engine)
    assert set(waiting) == {0}


def test_a_stop_in_a_late_report_leaves_no_later_token_in_the_cache():
    def stop_at_the_second_block(recorded):
        if len(recorded.blocks) == 2:
            recorded.job.cancel()
            stopped.set()

    def drafting_rightly():
        scripted = Scripted(model := tiny_target("qwen3_5"))
        scripted.follow(
            PROMPT + tokens_of(plain_reply(model, PROMPT, 12)), lengths=[3], block_size=4
        )
        return scripted.decoder

    stopped = threading.Event()
    with running(drafting_rightly) as engine:
        engine.submit([(first := Recorded(PROMPT, on_update=stop_at_the_second_block)).job])
        assert stopped.wait(60)
        wait_until(lambda: engine.status().live == 0)
        assert len(first.tokens) == 5
        assert Recorded([*PROMPT, *first.tokens, 1, 2]).on(engine).cached == len(PROMPT) + 5


def test_a_long_prompt_and_the_running_replies_get_equal_time():
    """By a clock on which a chunk takes four cycles."""
    turns, real = [], {name: getattr(Decoder, name) for name in ("read", "step")}

    def logged(name):
        return lambda *args, **named: turns.append(name) or real[name](*args, **named)

    replies = [Recorded([n], max_tokens=5000) for n in range(3)]
    prompt = Recorded(random_prompt(81), prefill_step_size=8, max_tokens=1)
    with (
        patch.multiple(Decoder, read=logged("read"), step=logged("step")),
        patch.object(loop, "perf_counter", lambda: len(turns) + 3 * turns.count("read")),
        running() as engine,
    ):
        engine.submit([each.job for each in (*replies, prompt)])
        prompt.wait()
    between_chunks = "".join(turn[0] for turn in turns).split("r")[-9:-1]
    assert between_chunks == ["ssss"] * 8


def test_a_very_wide_fixed_block_shares_the_others_cycles():
    wide, narrow = Recorded(PROMPT, block_size=64), [Recorded([n]) for n in range(2)]
    step = patch.object(Decoder, "step", autospec=True, side_effect=Decoder.step)
    with running() as engine, step as steps:
        engine.submit([each.job for each in (wide, *narrow)])
        assert [len(each.wait().tokens) for each in (wide, *narrow)] == [12] * 3
    batches = {tuple(s.settings.block_size for s in call.args[1]) for call in steps.call_args_list}
    assert (64, 4, 4) in batches


def test_a_short_request_overtakes_a_long_prefill_and_a_long_reply():
    prefill = Recorded(random_prompt(6000), prefill_step_size=16)
    reply, short = Recorded(PROMPT, max_tokens=5000), Recorded(PROMPT[::-1])
    with running() as engine:
        engine.submit([prefill.job, reply.job, short.job])
        short.wait()
        assert not prefill.blocks
        assert 0 < len(reply.tokens) < 5000
    assert isinstance(reply.updates[-1].error, Stopping)
    with pytest.raises(Stopping):
        engine.submit([Recorded(PROMPT).job])


def test_the_queue_is_bounded_and_a_cancelled_job_frees_its_place():
    first, second, third = (Recorded(PROMPT, max_tokens=n) for n in (5000, 3, 3))
    with running(max_live=1, max_waiting=1) as engine:
        engine.submit([first.job])
        with pytest.raises(Busy):
            engine.submit([second.job, third.job])
        engine.submit([second.job])
        while not first.blocks:
            time.sleep(0.01)
        assert engine.status()[:2] == (1, 1)
        first.job.cancel()
        assert len(third.on(engine).tokens) == len(second.tokens) == 3


def test_requests_that_do_not_fit_in_memory_together_run_in_turn():
    order = []
    jobs = [Recorded(random_prompt(30, n), on_update=order.append) for n in range(2)]
    with running(room=1) as engine:
        engine.submit([each.job for each in jobs])
        jobs[1].wait()
    assert order == sorted(order, key=jobs.index)


def test_once_replies_outgrow_the_memory_the_oldest_finishes_first():
    jobs = [Recorded(random_prompt(10, n), max_tokens=120, block_size=1) for n in range(2)]
    second_by_then = []
    jobs[0]._on_update = lambda _: second_by_then.append(len(jobs[1].tokens))
    room = 2 * (30 + 10 + SPARE_ROWS) + 40
    with running(size=CacheSize(per_token=1, fixed=10), room=room) as engine:
        engine.submit([each.job for each in jobs])
        assert len(jobs[1].wait().tokens) == 120
    assert 0 < second_by_then[-1] <= 41


def test_a_long_conversation_gives_up_spare_points_to_let_a_short_request_in():
    prompt = random_prompt(60)
    with running(size=CacheSize(per_token=0, fixed=10**7), room=7 * 10**7) as engine:
        for length in (20, 40):
            Recorded(prompt[:length], max_tokens=1).on(engine)
        long = Recorded(prompt, max_tokens=5000)
        engine.submit([long.job])
        Recorded(PROMPT[::-1]).on(engine)
        assert (long.cached, long.job.cancelled, len(long.tokens) < 5000) == (40, False, True)


def test_a_listener_can_stop_its_job_at_once():
    stopped = Recorded(PROMPT, on_update=lambda me: len(me.blocks) == 2 and me.job.cancel())
    with running(max_live=1) as engine:
        engine.submit([stopped.job])
        Recorded(PROMPT).on(engine)
    assert len(stopped.blocks) == 2


@pytest.mark.parametrize("step", ["extend", "open", "save", "fork"])
def test_after_a_failure_the_next_request_works(step):
    expected = tokens_of(plain_reply(tiny_target("qwen3_5"), PROMPT, 12))
    with running() as engine:
        Recorded(PROMPT[:10] + PROMPT, (10, 25)).on(engine)
        with patch.object(Prefix, step, side_effect=RuntimeError("out of memory")):
            failed = Recorded(PROMPT).on(engine)
        assert isinstance(failed.updates[-1], Failed)
        assert Recorded(PROMPT).on(engine).tokens == expected


def test_logprobs_are_mlx_lms():
    expected = plain_reply(tiny_target("qwen3_5"), PROMPT, 12)
    with running() as engine:
        got = Recorded(PROMPT, top_logprobs=3).on(engine)
    for token, response in zip(got.emitted, expected, strict=True):
        logprobs = np.array(response.logprobs)
        ids, values = map(list, zip(*token.top_logprobs, strict=True))
        assert ids == np.argsort(-logprobs)[:3].tolist()
        np.testing.assert_allclose([token.logprob, *values], logprobs[[token.id, *ids]], atol=2e-4)
    drafts = [sum(t.from_draft for t in block.tokens) + block.rejected for block in got.blocks]
    assert drafts[:4] == [0, 3, 3, 3]


def test_reply_penalties_count_every_generated_token_and_no_other():
    def by_definition(tokens, logits):
        counts = np.bincount(np.array(tokens)[len(PROMPT) :], minlength=logits.shape[1])
        return logits - (0.3 * (counts > 0) + 0.2 * counts).astype(np.float32)

    each = [reply_penalties(len(PROMPT), 0.3, 0.2), [by_definition]]
    with running() as engine:
        got, expected = (
            Recorded(PROMPT, top_logprobs=0, processors=one, max_tokens=40).on(engine).emitted
            for one in each
        )
    np.testing.assert_allclose(*([t.logprob for t in e] for e in (got, expected)), atol=2e-4)


def test_a_mac_is_kept_awake_while_there_is_work(tmp_path, monkeypatch):
    program, calls = tmp_path / "caffeinate", tmp_path / "calls"
    program.write_text(f'#!/bin/sh\necho "$@" > "{calls}.new"; mv "{calls}.new" "{calls}"\n')
    program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    with running() as engine:
        time.sleep(0.2)
        assert not calls.exists()
        Recorded(PROMPT).on(engine)
        deadline = time.monotonic() + 30
        while not calls.exists() and time.monotonic() < deadline:
            time.sleep(0.01)
    assert calls.read_text().split() == ["-i", "-t", "120", "-w", str(os.getpid())]


def test_a_job_that_only_reads_ends_with_no_token_and_fills_the_cache():
    warming = Recorded(random_prompt(40), (30,), max_tokens=1)
    warming.job.only_reads = True
    with running() as engine:
        assert warming.on(engine).updates[1:] == [Decoded([], 0, "length")]
        assert Recorded([*random_prompt(40)[:30], 1, 2]).on(engine).cached == 30


def test_a_fork_does_not_make_a_running_reply_copy_its_kv():
    def deep():
        target = tiny_target(num_hidden_layers=12, num_attention_heads=2)
        return Decoder(target, tiny_drafter(num_target_layers=12))

    prompt = random_prompt(600)
    long = Recorded(prompt, (50,), max_tokens=5000)
    fork = Recorded(prompt[:50] + random_prompt(20, 1), max_tokens=1, block_size=1)
    with running(deep) as engine:
        engine.submit([long.job])
        wait_until(lambda: len(long.blocks) > 2)
        with measured_peak() as peak:
            assert fork.on(engine).cached == 50
    assert peak.bytes < 1.1 * engine.capacity.bytes_for(70, 1)
