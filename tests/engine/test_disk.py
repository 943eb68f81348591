"""Saved points that outlast the engine, or its memory."""

import errno
import logging
import random
import shutil
import stat
import threading
from contextlib import contextmanager
from types import SimpleNamespace

import mlx.core as mx
import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

from dflash2_mlx.decoding.decoder import Decoder
from dflash2_mlx.engine import entry
from dflash2_mlx.engine.disk import archive, file, points
from dflash2_mlx.engine.disk.contents import Contents, Loaded
from dflash2_mlx.engine.disk.fingerprint import fingerprint
from dflash2_mlx.engine.disk.folder import Folder
from dflash2_mlx.target.caches import Growing
from dflash2_mlx.target.options import CacheOptions
from tests.decoding.test_exactness import LFM2
from tests.server.process import wait_until
from tests.support import DATA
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
            index = engine._live[0].entry.prefix.states[engine._decoder.drafting.copier]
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
    used = [each.name.length for each in folder.listing() if each.used_at > before[each.name]]
    assert used == [20, 16]  # the segment goes last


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
    assert len(folder.names()) == len(before) + 3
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
    with start(cache_bytes=0) as engine:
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


def test_a_disk_that_is_behind_holds_no_more_conversations_in_memory(start, folder, monkeypatch):
    monkeypatch.setattr(archive, "_MOST_BACKLOG", 1)
    with start(cache_bytes=0, max_live=1) as engine, held(monkeypatch, "write"):
        for length in (40, 50, 2):
            Recorded(random_prompt(length, length), max_tokens=1).on(engine)
    assert 39 in lengths(folder) and 49 not in lengths(folder)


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
        for length in (60, 300):  # the second would not fit even alone
            Recorded(random_prompt(length, length), max_tokens=1).on(engine)
    assert lengths(folder) == [59, 70] and "No space left" in caplog.text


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
    lambda path, _: rewritten(path, format="2"),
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
                names = sorted(name for name in folder.names() if name.length > len(SYSTEM))
                damage(folder.path_of(name := chance.choice(names)), chance)
                caplog.clear()
            reply = turn(FIRST, max_tokens=4).on(engine)
            assert reply.tokens == expected
            if damage:
                assert reply.cached == len(SYSTEM)
                assert str(name) in caplog.text or (damage is DAMAGES[3] and name.kind == "point")
            wait_until(lambda: lengths(folder) == [len(SYSTEM), HISTORY], 20)
            wait_until(lambda: not engine._archive._writes)


def test_whatever_changes_the_caches_changes_the_fingerprint():
    def of(change=None, drafter=tiny_drafter, options=None, settings=None):
        model = tiny_target()
        if change:
            change(model)
        return fingerprint(Decoder(model, drafter()), options or CacheOptions(), settings)

    def one_weight(model):
        weight = model.layers[2].mlp.up_proj.weight
        weight[77, 33] = weight[77, 33] * 1.000001

    def two_swapped(model):
        weight = model.layers[0].mlp.up_proj.weight
        weight[5, :2] = weight[5, 1::-1]

    others = [
        of(one_weight),
        of(two_swapped),
        of(lambda model: model.set_dtype(mx.bfloat16)),
        of(drafter=lambda: None),
        of(drafter=lambda: tiny_drafter(bits=8)),
        of(drafter=lambda: tiny_drafter(target_layer_ids=[0, 1, 3])),
        of(options=CacheOptions(kv_bits=8)),
        of(options=CacheOptions(kv_bits=8, quantized_kv_start=0)),
        of(options=CacheOptions(max_kv_size=99)),
        of(settings={"rope_theta": 5}),
    ]
    assert of() == of()
    assert len({of(), *others}) == len(others) + 1


def test_16_bit_arrays_come_back_and_a_later_write_does_not_reach_the_disk():
    rows = mx.arange(24).reshape(1, 2, 4, 3).astype(mx.bfloat16)
    mx.eval(rows)
    contents = Contents.of([[Growing(rows[:, :, :3]), 3], (rows.astype(mx.float16), None, "a")])
    expected = rows.tolist()
    rows[:, :, :1] = -1
    mx.eval(rows)
    (growing, offset), (state, *rest) = Loaded.of(contents).dump()
    assert (growing.dtype, state.dtype, offset, rest) == (mx.bfloat16, mx.float16, 3, [None, "a"])
    assert state.tolist() == expected and mx.array_equal(growing, state[:, :, :3])


def fixture_decoder():
    narrow = {"num_key_value_heads": 1, "head_dim": 8, "linear_value_head_dim": 4}
    drafter = tiny_drafter(layer_types=["sliding_attention", "full_attention"], **narrow)
    return Decoder(tiny_target("qwen3_5", **narrow), drafter)


def test_format_1_still_opens(tmp_path):
    """The folder was written with `fixture_decoder`, for this prompt."""
    shutil.copytree(DATA / "prefixes-format-1", tmp_path / "prefixes")
    with running(fixture_decoder, disk=(tmp_path / "prefixes", ROOMY)) as engine:
        warm, warm_scores = with_lattices(Recorded(random_prompt(530)), engine)
    with running(fixture_decoder) as engine:
        cold, cold_scores = with_lattices(Recorded(random_prompt(530)), engine)
    assert (warm.cached, warm.tokens) == (529, cold.tokens)
    np.testing.assert_allclose(warm_scores, cold_scores, atol=2e-3)
