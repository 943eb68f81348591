"""Who waits for whom, on a clock that counts the rows that go through a layer."""

from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest

from dflash2_mlx.decoding.decoder import Decoder
from dflash2_mlx.engine import loop, rota, turns
from dflash2_mlx.engine.job import Failed
from dflash2_mlx.target.target import Target
from tests.support.tiny import CACHE_KINDS, random_prompt, tiny_drafter, tiny_head, tiny_target

from .running import Recorded, running
from .test_disk import cold_text
from .test_prefix_cache import FIRST, OPENING, SECOND, SYSTEM, turn, with_lattices

pytestmark = pytest.mark.usefixtures("probed_once")

LONG = random_prompt(81, seed=9)


class Timeline:
    """Notes an L for each layer of the chunk of `LONG`, an r for another and an s for a cycle.

    A layer takes 4 seconds, and each of the others 1.
    """

    def __init__(self, monkeypatch):
        self.events, self.after_first_layer = "", lambda: None
        read, step = Decoder.read, Decoder.step

        def noted_read(decoder, sequence, most, meanwhile=None):
            def after_layer():
                self.events += "L"
                if self.events.count("L") == 1:
                    self.after_first_layer()
                meanwhile()

            self.events += "" if meanwhile else "r"
            read(decoder, sequence, most, after_layer if meanwhile else lambda: None)

        def noted_step(*args, **named):
            self.events += "s"
            return step(*args, **named)

        monkeypatch.setattr(Decoder, "read", noted_read)
        monkeypatch.setattr(Decoder, "step", noted_step)
        monkeypatch.setattr(loop, "perf_counter", self.now)
        monkeypatch.setattr(rota, "perf_counter", self.now)
        monkeypatch.setattr(loop, "SMALL_CHUNK", 16)
        monkeypatch.setattr(turns, "_SHORT_PROMPT", 40)

    def now(self):
        return len(self.events) + 3 * self.events.count("L")

    def run(self, engine, long, arriving=(), then=lambda: None):
        """`arriving` come while the first layer of `long` runs."""
        self.after_first_layer = lambda: (engine.submit([each.job for each in arriving]), then())
        engine.submit([long.job])


@pytest.fixture
def timeline(monkeypatch):
    return Timeline(monkeypatch)


@pytest.mark.parametrize("family", CACHE_KINDS)
def test_a_short_request_is_answered_inside_a_long_chunk(timeline, family):
    long, short = Recorded(LONG, max_tokens=4), Recorded(FIRST[:9], max_tokens=3, block_size=1)
    with running(family) as engine:
        timeline.run(engine, long, [short])
        long.wait()
    assert timeline.events.startswith("LrsssLLLs")
    assert [each.tokens for each in (long, short)] == [cold_text(x, family) for x in (long, short)]


def test_a_reply_gets_half_of_a_chunks_time_and_its_tokens_do_not_wait(timeline):
    reply, layers = Recorded([1], max_tokens=5000, block_size=1), []
    reply._on_update = lambda _: layers.append(timeline.events.count("L"))
    with running() as engine:
        timeline.run(engine, long := Recorded(LONG, max_tokens=1), [reply])
        long.wait()
    assert timeline.events.startswith("Lrsss" + "Lssss" * 3)
    assert layers[1:16] == [1] * 3 + [2] * 4 + [3] * 4 + [4] * 4


def test_the_work_between_a_replys_turns_counts_as_its_time(timeline, monkeypatch):
    def slow_admit(engine, admit=loop.Engine.admit):
        timeline.events += "aa"
        return admit(engine)

    monkeypatch.setattr(loop.Engine, "admit", slow_admit)
    reply = Recorded([1], max_tokens=40, block_size=1)
    with running() as engine:
        timeline.run(engine, long := Recorded(LONG, max_tokens=1), [reply])
        long.wait()
    assert timeline.events.replace("a", "").startswith("Lrs" + "Lss" * 3)


def test_a_request_whose_client_has_left_is_not_started_in_a_pause(timeline):
    long, gone = Recorded(LONG, max_tokens=1), Recorded(FIRST[:9])
    with running() as engine:
        timeline.run(engine, long, [gone], then=gone.job.cancel)
        long.wait()
    assert gone.updates == []


def test_a_request_with_an_image_left_to_read_is_not_short():
    def live(read):
        prefix = SimpleNamespace(tokens=[0] * read, spans=[SimpleNamespace(stop=5)])
        return SimpleNamespace(unread=9 - read, sequence=SimpleNamespace(prefix=prefix))

    assert (turns.is_short(live(4)), turns.is_short(live(5))) == (False, True)


def test_another_long_prompt_waits_for_the_chunks_end(timeline):
    with running() as engine:
        other = Recorded(random_prompt(50), max_tokens=1)
        timeline.run(engine, Recorded(LONG, max_tokens=1), [other])
        other.wait()
    assert timeline.events.startswith("LLLL") and "r" not in timeline.events


def test_a_paused_prompt_whose_client_leaves_is_kept_whole(timeline):
    long, short = Recorded(LONG), Recorded(FIRST[:9], max_tokens=2)
    with running() as engine:
        timeline.run(engine, long, [short], then=long.job.cancel)
        short.wait()
        retry = Recorded(LONG, max_tokens=4).on(engine)
    assert (retry.cached, retry.tokens) == (len(LONG) - 1, cold_text(retry))


def test_in_a_pause_one_request_forks_from_the_paused_one_and_another_fails_alone(timeline):
    long, fork = Recorded(SYSTEM + LONG, max_tokens=4), Recorded(SYSTEM + OPENING, max_tokens=3)
    broken = Recorded([1], processors=[lambda *_: 1 / 0])
    with running() as engine:
        with patch.object(loop, "SMALL_CHUNK", 99):
            Recorded([*SYSTEM, 0], max_tokens=1).on(engine)
        timeline.run(engine, long, [fork, broken])
        long.wait()
    assert isinstance(broken.updates[-1], Failed)
    for each in (long, fork):
        assert (each.cached, each.tokens) == (len(SYSTEM), cold_text(each))


@pytest.mark.parametrize("family", CACHE_KINDS)
def test_requests_read_their_few_uncached_tokens_in_shared_passes(family):
    jobs = [turn(SECOND[:count], max_tokens=3) for count in (2, 2, 3, 4)]
    with running(family) as engine:
        turn(FIRST, max_tokens=1).on(engine)
        with spied(Target, "read") as alone, spied(Decoder, "read_together") as shared:
            engine.submit([each.job for each in jobs])
            assert [each.wait().tokens for each in jobs] == [cold_text(x, family) for x in jobs]
        later = turn(SECOND[:4], FIRST, max_tokens=3).on(engine)
    # One pass up to their points, and one for their replies' opening.
    assert (alone.call_count, [len(call.args[1]) for call in shared.call_args_list]) == (0, [4, 4])
    assert (later.cached, later.tokens) == (len(SYSTEM) + 4, cold_text(later, family))


@pytest.mark.parametrize("drafter", [tiny_drafter, tiny_head])
def test_a_shared_pass_leaves_the_drafter_the_same_context(drafter):
    def scores_after(*groups):
        with running(lambda: Decoder(tiny_target("qwen3_5"), drafter())) as engine:
            for group in groups:
                jobs = [Recorded(prompt, (5,), max_tokens=1) for prompt in group]
                engine.submit([each.job for each in jobs])
                assert all(each.wait().tokens for each in jobs)
            again, scores = with_lattices(Recorded(second, max_tokens=2), engine)
        assert again.cached == 5
        return scores

    first, second = FIRST[:9], SECOND[:12]
    np.testing.assert_allclose(scores_after([first, second]), scores_after([second]), atol=1e-3)


def spied(owner, name):
    return patch.object(owner, name, autospec=True, side_effect=getattr(owner, name))
