"""Errors as MLX raises them for a Mac's GPU: once, and in whichever call comes next."""

from itertools import count
from unittest.mock import Mock, patch

import mlx.core as mx
import pytest

from dflash2_mlx.decoding.prefix import Prefix
from dflash2_mlx.decoding.settings import Settings
from dflash2_mlx.engine.disk import archive
from dflash2_mlx.engine.disk.contents import Contents
from dflash2_mlx.engine.job import Failed
from dflash2_mlx.engine.live import LiveJob
from dflash2_mlx.generation import start_alone
from dflash2_mlx.server.errors import as_api_error
from dflash2_mlx.system.gpu_errors import GpuError
from dflash2_mlx.target.options import CacheOptions
from dflash2_mlx.target.target import Target
from tests.engine.running import Recorded, running, tiny_decoder
from tests.support.caches import caches_of
from tests.support.scripted import plain_reply, tokens_of
from tests.support.tiny import random_prompt, tiny_target

pytestmark = pytest.mark.usefixtures("probed_once")

WATCHDOG = (
    "[METAL] Command buffer execution failed: Impacting Interactivity "
    "(0000000e:kIOGPUCommandBufferCallbackErrorImpactingInteractivity)."
)
PROMPT = random_prompt(40)


def expected(prompt, tokens=12):
    return tokens_of(plain_reply(tiny_target("qwen3_5"), prompt, tokens))


@pytest.mark.parametrize(("is_harmed", "cached"), [(False, 20), (True, 0)])
def test_a_failed_chunk_ends_one_request_and_a_retry_goes_on_from_sound_rows(is_harmed, cached):
    real, chunks = Prefix.extend, count(1)

    def extend(prefix, tokens, *rest):
        real(prefix, tokens, *rest)
        if len(tokens) == 10 and next(chunks) == 3:
            if is_harmed:
                caches_of(prefix).entries[-1].values[:, :, 19] = 0
            raise RuntimeError(WATCHDOG)

    other, long = Recorded([1, 2], max_tokens=60), Recorded(PROMPT, prefill_step_size=10)
    with running() as engine, patch.object(Prefix, "extend", extend):
        engine.submit([other.job, long.job])
        error = as_api_error(long.wait().updates[-1].error)
        retry = Recorded(PROMPT).on(engine)
        other.wait()
    assert (error.status, error.code) == (503, "gpu_error") and "display" in str(error)
    assert (retry.cached, retry.tokens) == (cached, expected(PROMPT))
    assert other.tokens == expected([1, 2], 60)


@pytest.mark.parametrize("where", ["processor", "listener"])
def test_an_error_that_one_reply_meets_fails_them_all(where):
    def processor(tokens, logits):
        if len(tokens) > 4:
            raise RuntimeError(WATCHDOG)
        return logits

    def listener(me):
        if len(me.updates) == 3:
            raise RuntimeError(WATCHDOG)

    own = {"processors": [processor]} if where == "processor" else {"on_update": listener}
    jobs = [Recorded([1], **own), Recorded([2], max_tokens=60)]
    with running() as engine:
        engine.submit([each.job for each in jobs])
        assert [type(each.wait().updates[-1]) for each in jobs] == [Failed] * 2
        assert Recorded(PROMPT).on(engine).tokens == expected(PROMPT)


def test_the_cycle_does_not_take_it_for_one_sequences_own():
    decoder = tiny_decoder()
    options = Settings(processors=[Mock(side_effect=RuntimeError(WATCHDOG))]), Settings()
    with pytest.raises(GpuError, match="Impacting Interactivity"):
        decoder.step([start_alone(decoder, [1], each, CacheOptions()) for each in options])


def test_an_error_that_another_job_meets_between_a_chunks_layers_fails_that_chunk():
    long, other = Recorded(random_prompt(300)), Recorded([1], max_tokens=5000)
    real, errors = Target.read, []

    def read(target, cache, tokens, *rest):
        errors.extend([RuntimeError(WATCHDOG)] * (len(tokens) > 256))
        return real(target, cache, tokens, *rest)

    def report(live):
        if errors and live.job is other.job:
            raise errors.pop()

    with (
        running() as e,
        patch.object(Target, "read", read),
        patch.object(LiveJob, "report", report),
    ):
        e.submit([other.job, long.job])
        assert [type(each.wait().updates[-1]) for each in (other, long)] == [Failed] * 2


@pytest.mark.parametrize("when", ["evicted", "idle", "fetched"])
def test_an_error_that_the_disks_work_meets_fails_the_replies(tmp_path, monkeypatch, when):
    disk = tmp_path, 10**9
    if when == "fetched":
        with running(disk=disk) as engine:
            Recorded(PROMPT).on(engine)
    if when == "idle":
        monkeypatch.setattr(archive, "_IDLE_SECONDS", 0)
    owner, name = (Prefix, "load") if when == "fetched" else (Contents, "of")
    reply = Recorded([1], max_tokens=300, block_size=1)
    with running(disk=disk, max_cached=0 if when == "evicted" else None) as engine:
        with patch.object(owner, name, side_effect=RuntimeError(WATCHDOG)):
            engine.submit([reply.job, Recorded(PROMPT, max_tokens=1).job])
            assert isinstance(reply.wait().updates[-1], Failed)
        assert Recorded(PROMPT).on(engine).tokens == expected(PROMPT)


def test_the_engine_outlives_errors_in_work_that_nobody_waits_for():
    with running() as engine:
        with patch.object(mx, "synchronize", side_effect=RuntimeError(WATCHDOG)):
            Recorded([1]).on(engine)
            Recorded([2]).on(engine)
        assert Recorded(PROMPT).on(engine).tokens == expected(PROMPT)


def test_a_command_explains_it_in_one_line(dflash2, target_folder):
    with patch.object(Target, "read", side_effect=RuntimeError(WATCHDOG)):
        code, _, err = dflash2("generate", "--model", target_folder, "--no-draft", "-p", "hi")
    assert code == 1 and err.splitlines()[-1].startswith("dflash2: error: The GPU did not finish")
    assert "--prefill-step-size" in err
