"""Saved points that outlast the engine, or its memory."""

import errno
import gc
import itertools
import logging
import os
import random
import resource
import shutil
import stat
import sys
import threading
from collections import Counter
from contextlib import contextmanager
from types import SimpleNamespace

import mlx.core as mx
import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

from dflash2_mlx.decoding.decoder import Decoder
from dflash2_mlx.engine import entry, prefix_cache
from dflash2_mlx.engine.disk import archive, file, points
from dflash2_mlx.engine.disk.contents import Contents, Loaded
from dflash2_mlx.engine.disk.folder import Folder, Name
from dflash2_mlx.target.caches import Growing
from dflash2_mlx.target.options import CacheOptions
from tests.decoding.test_exactness import LFM2
from tests.server.process import wait_until
from tests.support.scripted import plain_reply, tokens_of
from tests.support.soak import sized
from tests.support.tiny import random_prompt, tiny_drafter, tiny_target

from .running import Recorded, running
from .test_prefix_cache import FIRST, SECOND, SYSTEM, held_after, turn, with_lattices

pytestmark = pytest.mark.usefixtures("probed_once")

HISTORY = len(SYSTEM + FIRST)
ROOMY = 10**9


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(points, "_SEGMENT", 16)
    return Folder(tmp_path / "prefixes")


@pytest.fixture
def start(folder):
    return lambda *args, budget=ROOMY, **named: running(*args, disk=(folder.path, budget), **named)


def lengths(folder, kind="point"):
    return sorted(name.length for name in folder.names() if name.kind == kind)


def cold_text(recorded, family="qwen3_5"):
    count = recorded.job.settings.max_tokens
    return tokens_of(plain_reply(tiny_target(family), recorded.job.prompt.tokens, count))


@contextmanager
def held(monkeypatch, name):
    """Stops `file.read` or `file.write` until the block ends, and gives an event for its start."""
    real, began, may_go = getattr(file, name), threading.Event(), threading.Event()
    monkeypatch.setattr(file, name, lambda *a: began.set() or (may_go.wait(60) and real(*a)))
    try:
        yield began
    finally:
        may_go.set()


@pytest.mark.parametrize(
    ("family", "changes", "options"),
    [
        ("qwen3_5", {}, {}),
        ("llama", {}, {}),
        ("gemma4", {}, {}),
        ("lfm2", LFM2, {}),
        ("qwen3", {}, {"max_kv_size": 20}),
        ("qwen3_5", {}, {"kv_bits": 8, "kv_group_size": 32, "quantized_kv_start": 0}),
    ],
    ids=["hybrid", "sliding", "shared KV", "unknown kind", "bounded", "quantized"],
)
def test_after_a_restart_a_turn_has_the_same_text_and_drafts(start, family, changes, options):
    def decoder():
        drafter = tiny_drafter(layer_types=["sliding_attention", "full_attention"])
        return Decoder(tiny_target(family, **changes), drafter)

    with start(decoder, cache_options=CacheOptions(**options)) as engine:
        turn(FIRST).on(engine)
    with running(decoder, cache_options=CacheOptions(**options)) as engine:
        turn(FIRST).on(engine)
        expected, expected_scores = with_lattices(turn(FIRST, SECOND), engine)
    with start(decoder, cache_options=CacheOptions(**options)) as engine:
        got, scores = with_lattices(turn(FIRST, SECOND), engine)
        assert turn(SECOND).on(engine).cached == len(SYSTEM)
    assert (got.cached, got.tokens) == (HISTORY, expected.tokens)
    np.testing.assert_allclose(scores, expected_scores, atol=1e-4)


def test_points_before_and_after_the_cache_is_quantized_share_no_segment(start):
    options = CacheOptions(kv_bits=8, kv_group_size=32, quantized_kv_start=35)
    cached = []
    for prompt in (FIRST[:20], FIRST, FIRST, FIRST[:20]):
        with start("qwen3", cache_options=options) as engine:
            cached.append(Recorded(prompt, max_tokens=1).on(engine).cached)
    assert cached == [0, 19, 40, 19]


def test_after_a_restart_copies_come_from_the_restored_tokens(start):
    with start() as engine:
        turn(FIRST).on(engine)
    found = []

    def look(recorded):
        if len(recorded.updates) == 2:
            index = engine.live[0].entry.prefix.states[engine._decoder.drafting.copier]
            found.append(index.copies(FIRST[0]).find(tuple(FIRST[1:4])))

    with start() as engine:
        assert turn(FIRST, on_update=look).on(engine).cached == HISTORY
    assert (found[0].token, found[0].source) == (FIRST[4], len(SYSTEM) + 4)


def test_a_point_inside_the_system_turn_lasts_and_a_read_marks_it_as_used(
    start, folder, monkeypatch
):
    monkeypatch.setattr(entry, "_inside", lambda start, end: (end - 10,) if end > start else ())
    with start() as engine:
        turn(FIRST).on(engine)
    assert lengths(folder) == [20, len(SYSTEM), HISTORY]
    before = {each.name: each.used_at for each in folder.listing()}
    with start(budget=0) as engine:  # so that no write marks any
        assert Recorded(SYSTEM[:25] + SECOND).on(engine).cached == 20
    used = [each.name[1:3] for each in folder.listing() if each.used_at > before[each.name]]
    assert used == [("point", 20), ("segment", 16), ("context", 20)]  # a point before its segment


def test_a_turn_writes_only_its_newest_point_and_its_new_segments(start, folder):
    with start() as engine:
        turn(FIRST).on(engine)
        turn(FIRST, SECOND).on(engine)
        assert folder.names() == []
    newest = HISTORY + len(SECOND)
    assert lengths(folder) == [len(SYSTEM), newest]
    assert lengths(folder, "segment") == [16, 32, 48, 64, 80]
    before = {path: path.stat().st_ino for path in folder.path.glob("*.safetensors")}
    with start() as engine:
        turn(FIRST, SECOND, SECOND).on(engine)
    assert all(path.stat().st_ino == inode for path, inode in before.items())
    assert len(folder.names()) == len(before) + 4  # two segments, the point and its context
    paths = [folder.path, *map(folder.path_of, folder.names())]
    modes = {stat.S_IMODE(path.stat().st_mode) for path in paths}
    assert modes == {0o700, 0o600}


def test_an_idle_conversation_is_written(start, folder, monkeypatch):
    clock = [0.0]
    monkeypatch.setattr(archive, "monotonic", lambda: clock[0])
    with start() as engine:
        turn(FIRST).on(engine)
        wait_until(lambda: engine.status().cache_bytes)
        clock[0] = 29.0
        Recorded([1, 2, 3]).on(engine)
        assert folder.names() == []
        clock[0] = 30.0
        wait_until(lambda: lengths(folder) == [len(SYSTEM), HISTORY])


def test_an_evicted_conversation_serves_while_it_is_written_and_after(start, folder, monkeypatch):
    with start(max_cached=0) as engine:
        with held(monkeypatch, "write") as began:
            turn(FIRST).on(engine)
            assert began.wait(60)
            during = turn(FIRST, SECOND).on(engine)
        wait_until(lambda: len(lengths(folder)) == 3)
        after = turn(FIRST, FIRST).on(engine)
    assert [(each.cached, each.tokens) for each in (during, after)] == [
        (HISTORY, cold_text(each)) for each in (during, after)
    ]


def test_a_conversation_is_written_before_memory_takes_one_of_its_lasting_points(start, folder):
    with running() as engine:
        budget = int(0.5 * held_after(engine, [turn(FIRST)]))
    with start(cache_bytes=budget) as engine:
        assert held_after(engine, [turn(FIRST)])  # so it was not evicted
    assert lengths(folder) == [len(SYSTEM), HISTORY]


def conversation(seed):
    return Recorded(random_prompt(300, seed), max_tokens=1)


def test_a_prompt_waits_for_the_memory_that_a_write_holds_and_replies_go_on(
    start, folder, monkeypatch
):
    monkeypatch.setattr(prefix_cache, "monotonic", lambda: 1.0)
    reply, later = Recorded([1], max_tokens=8000), conversation(1)
    with start(cache_bytes=0) as engine:
        with held(monkeypatch, "write") as began:
            engine.submit([reply.job])
            conversation(0).on(engine)
            assert began.wait(60)
            engine.submit([later.job])
            cycles = len(reply.blocks)
            wait_until(lambda: len(reply.blocks) > cycles + 5)
            assert engine.status().cache_bytes > 300 * 512 and not later.updates
            reply.job.cancel()
        later.wait()
    assert lengths(folder).count(299) == 2


def test_a_disk_that_stalls_holds_nothing_beyond_the_budget(start, monkeypatch, caplog):
    def settled_bytes(engine):
        wait_until(lambda: engine.status().live == 0 < engine.status().cache_bytes <= budget, 10)
        gc.collect()
        return mx.get_active_memory()

    with running("qwen3") as engine:
        budget = int(1.2 * held_after(engine, [conversation(0)]))
    monkeypatch.setattr(archive, "_PATIENCE_SECONDS", 0.05)
    with start("qwen3", cache_bytes=budget) as engine, held(monkeypatch, "write"):
        conversation(0).on(engine)
        with_one = settled_bytes(engine)
        conversation(1).on(engine)
        conversation(2).on(engine)
        monkeypatch.setattr(archive, "_PATIENCE_SECONDS", 600)  # it has had its chance
        conversation(3).on(engine)
        assert conversation(3).on(engine).cached == 299
        assert settled_bytes(engine) - with_one < 0.5 * budget
    assert "The disk is behind" in caplog.text


def test_a_conversation_that_goes_on_during_its_write_spoils_no_file(start, monkeypatch):
    monkeypatch.setattr(archive, "_IDLE_SECONDS", 0)
    with start() as engine, held(monkeypatch, "write") as began:
        Recorded(FIRST, (20,)).on(engine)
        assert began.wait(60)
        assert Recorded(FIRST[:20] + SECOND).on(engine).cached == 20
    with start() as engine:
        again = Recorded(FIRST).on(engine)
    assert again.tokens == cold_text(again)


def test_others_are_served_while_a_prefix_is_read_and_its_twins_share_it(start, monkeypatch):
    with start() as engine:
        turn(FIRST).on(engine)
    twins, leaver = [turn(FIRST, SECOND) for _ in range(2)], turn(FIRST, FIRST)
    with start() as engine:
        with held(monkeypatch, "read") as began:
            engine.submit([each.job for each in (leaver, *twins)])
            assert began.wait(60)
            assert len(Recorded([1, 2, 3]).on(engine).tokens) == 12
            leaver.job.cancel()
        assert [each.wait().cached for each in twins] == [HISTORY, HISTORY + len(SECOND)]
    assert leaver.updates == []


def test_a_prompt_that_a_stop_interrupts_is_kept_as_far_as_it_got(start, folder):
    prompt, real = Recorded(random_prompt(200), prefill_step_size=8), Decoder.read

    def read(decoder, sequence, most):
        real(decoder, sequence, most)
        if len(sequence.prefix.tokens) == 40:
            engine.stop()

    with pytest.MonkeyPatch.context() as patch, start() as engine:
        patch.setattr(Decoder, "read", read)
        prompt.on(engine)
    assert lengths(folder) == [40]


def test_the_least_recently_used_go_first_and_what_stays_is_whole(start, folder):
    def used(*seeds, budget=ROOMY):
        cached = []
        for seed in seeds:
            with start(budget=budget) as engine:
                cached.append(Recorded(random_prompt(70, seed), max_tokens=1).on(engine).cached)
        return cached

    used(0, 1)
    budget = sum(each.size for each in folder.listing()) + 6 * points._HEADER_BYTES
    assert used(0, 2, budget=budget) == [69, 0]
    for seed in range(3, 5):
        used(0, seed, budget=budget)
    assert sum(each.size for each in folder.listing()) <= budget
    assert used(0, 4, 1) == [69, 69, 0]


def test_a_point_over_the_budget_or_with_too_few_tokens_pushes_nothing_out(
    start, folder, monkeypatch
):
    with start(budget=10**5) as engine:
        turn(FIRST).on(engine)
    assert folder.names() == []
    monkeypatch.setattr(archive, "_MOST_STATE_PER_TOKEN", 100)
    with start() as engine:
        turn(FIRST).on(engine)
    assert folder.names() == []


def test_a_full_disk_is_a_line_in_the_log(start, folder, monkeypatch, caplog):
    def until_full(tensors, path, metadata):
        path.write_bytes(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(file, "save_file", until_full)
    with start(cache_bytes=0) as engine:
        replies = [turn(FIRST).on(engine) for _ in range(2)]
    assert replies[1].tokens == cold_text(replies[1])
    assert "not written to disk: [Errno 28] No space" in caplog.text
    assert [path.name for path in folder.path.iterdir()] == ["CACHEDIR.TAG"]


def test_on_a_disk_that_has_filled_up_old_points_make_room(start, folder, monkeypatch, caplog):
    def usage(_):
        return SimpleNamespace(free=0)

    monkeypatch.setattr(points, "_HEADER_BYTES", 2048)
    with start() as engine:
        for length in (70, 71):
            Recorded(random_prompt(length, length), max_tokens=1).on(engine)
    monkeypatch.setattr(shutil, "disk_usage", usage)
    with start() as engine:
        for length in (50, 300):  # the second would not fit even alone
            Recorded(random_prompt(length, length), max_tokens=1).on(engine)
    assert lengths(folder) == [49, 70] and "No space left" in caplog.text


def rewritten(path, **changes):
    with safe_open(path, "numpy") as opened:
        metadata = opened.metadata()
    save_file(load_file(path), path, metadata | changes)


def flip_a_bit(path, chance, within=None):
    data = bytearray(path.read_bytes())
    data[chance.randrange(within or len(data))] ^= 1 << chance.randrange(8)
    path.write_bytes(data)


DAMAGES = [
    flip_a_bit,
    lambda path, chance: flip_a_bit(path, chance, within=200),
    lambda path, chance: path.write_bytes(
        (data := path.read_bytes())[: chance.randrange(len(data))]
    ),
    lambda path, _: path.unlink(),
    lambda path, _: rewritten(path, format="1"),
    lambda path, chance: shutil.copy(
        chance.choice(sorted({*path.parent.glob("*.safetensors")} - {path})), path
    ),
]


def test_any_damage_is_a_miss_with_the_cold_text_and_is_then_mended(start, folder, caplog):
    chance, expected = random.Random(0), cold_text(turn(FIRST, max_tokens=4))
    caplog.set_level(logging.WARNING)
    with start(cache_bytes=0) as engine:
        for damage in [None, *DAMAGES * sized(2, soak=20)]:
            if damage:
                later = (name for name in folder.names() if name.length > len(SYSTEM))
                names = sorted(name for name in later if name.kind != "context")
                damage(folder.path_of(name := chance.choice(names)), chance)
                caplog.clear()
            reply = turn(FIRST, max_tokens=4).on(engine)
            assert reply.tokens == expected
            if damage:
                assert reply.cached == len(SYSTEM)
                assert str(name) in caplog.text or (damage is DAMAGES[3] and name.kind == "point")
            wait_until(lambda: lengths(folder) == [len(SYSTEM), HISTORY], 20)
            wait_until(lambda: not engine._archive._writes)


def test_a_damaged_context_costs_only_the_drafters_view_of_the_prompt(start, folder, caplog):
    with start() as engine:
        Recorded(FIRST).on(engine)
    (context,) = (name for name in folder.names() if name.kind == "context")
    flip_a_bit(folder.path_of(context), random.Random(0))
    with start() as engine:
        again = Recorded(FIRST).on(engine)
    assert (again.cached, again.tokens) == (len(FIRST) - 1, cold_text(again))
    assert str(context) in caplog.text and context not in folder.names()


def test_a_file_that_is_cut_short_at_any_moment_of_its_read_is_whole_or_damaged(tmp_path):
    """Read through a memory map, it would end this process with SIGBUS."""

    def read_and_cut_short(after_calls):
        path, calls = tmp_path / "a-b", itertools.count()
        file.write(path, {"a": np.arange(2**13), "b": np.arange(2**13)}, {})
        sys.setprofile(lambda *_: next(calls) == after_calls and os.truncate(path, 5000))
        try:
            return int(file.read(path)[0]["b"][-1])
        except file.Damaged:
            return "damaged"
        finally:
            sys.setprofile(None)

    assert set(map(read_and_cut_short, range(100))) == {"damaged", 2**13 - 1}


def test_too_many_open_files_is_a_miss_that_removes_nothing(start, folder, caplog):
    with start() as engine:
        turn(FIRST).on(engine)
    names, limits = set(folder.names()), resource.getrlimit(resource.RLIMIT_NOFILE)
    with start(budget=0, cache_bytes=0) as engine:  # so that no write mends anything
        Recorded([1, 2]).on(engine)
        resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
        try:
            starved = turn(FIRST).on(engine)
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        assert (starved.cached, turn(FIRST).on(engine).cached) == (0, HISTORY)
    assert set(folder.names()) == names and "Too many open files" in caplog.text


def test_a_request_lists_no_folder_and_asks_nothing_of_it_on_the_engines_thread(
    start, folder, monkeypatch
):
    def counted(name, real):
        def call(path, *more, **named):
            if str(path) == str(folder.path) or "a" * 16 in str(path):
                calls[name, threading.current_thread().name.endswith("(serve)")] += 1
            return real(path, *more, **named)

        return call

    folder.path.mkdir()
    (folder.path / "notes.txt").touch()  # so it is never marked for backups
    for length in range(1, 501):
        (path := folder.path_of(Name("a" * 16, "segment", length, "b" * 32))).touch()
        os.truncate(path, 10**5)
    calls = Counter()
    with start(budget=500 * 10**5, cache_bytes=0) as engine:
        for name in ("scandir", "listdir", "stat", "lstat", "unlink"):
            monkeypatch.setattr(os, name, counted(name, getattr(os, name)))
        assert [turn(part).on(engine).cached for part in (FIRST, SECOND)] == [0, len(SYSTEM)]
    assert {name for name, _ in calls} <= {"stat", "lstat", "unlink"} and calls["unlink", False]
    assert calls.total() < 200 and not any(is_the_engines for _, is_the_engines in calls)


def test_a_point_that_another_server_has_written_is_found(start, monkeypatch):
    monkeypatch.setattr(archive, "_LOOK_SECONDS", 0)
    with start() as engine:
        with start() as other:
            turn(FIRST).on(other)
        wait_until(lambda: HISTORY in engine._archive._points._index.point_lengths, 10)
        assert turn(FIRST).on(engine).cached == HISTORY


def test_16_bit_arrays_come_back_and_a_later_write_does_not_reach_the_disk():
    rows = mx.arange(24).reshape(1, 2, 4, 3).astype(mx.bfloat16)
    mx.eval(rows)
    contents = Contents.of([[Growing(rows[:, :, :3]), 3], (rows.astype(mx.float16), None, "a")], 3)
    expected = rows.tolist()
    rows[:, :, :1] = -1
    mx.eval(rows)
    (growing, offset), (state, *rest) = Loaded.of(contents).dump()
    assert (growing.dtype, state.dtype, offset, rest) == (mx.bfloat16, mx.float16, 3, [None, "a"])
    assert state.tolist() == expected and mx.array_equal(growing, state[:, :, :3])
