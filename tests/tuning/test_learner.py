"""`serve --learn`."""

import logging
import shutil
import threading

import pytest

from dflash2_mlx import DFlashError
from dflash2_mlx.decoding.prompt import Prompt
from dflash2_mlx.decoding.settings import Settings
from dflash2_mlx.decoding.stream import cycles
from dflash2_mlx.drafter.formats.adapter import Adapter
from dflash2_mlx.engine import loop, rota
from dflash2_mlx.engine.job import Retention
from dflash2_mlx.loading.tuned import stored_folders
from dflash2_mlx.target.options import CacheOptions
from dflash2_mlx.tuning import learner as learning
from dflash2_mlx.tuning.learner import Learner
from dflash2_mlx.tuning.student import Student
from dflash2_mlx.tuning.tunable import Tunable
from tests.engine.running import Recorded, running
from tests.server.assembled import config_from, served_with
from tests.server.process import wait_until

from .counting import ids_of, letters, loaded, save_pair

pytestmark = [
    pytest.mark.usefixtures("probed_once"),
    pytest.mark.filterwarnings("ignore:The acceptance length"),  # the stock drafter is random
]


@pytest.fixture
def pair(tmp_path, monkeypatch):
    monkeypatch.setattr(learning, "_PASSES", 24)  # as the replies are few and short
    return save_pair(tmp_path)


class Serving:
    """A learner, and what the engine does for it."""

    def __init__(self, pair, budget=10**8):
        model = loaded(pair)
        self.decoder, self.tunable = model.decoder, Tunable(model)
        self.learner, self.next_start = Learner(self.tunable, budget), 0

    def reply(self, count, retention=None):
        """Gives the replies' acceptance length."""
        decoder, settings = self.decoder, Settings(block_size=4, max_tokens=24)
        starts = range(self.next_start, self.next_start + count)
        self.next_start += count
        prompts = (Prompt(ids_of(letters(3 * start, 2))) for start in starts)
        batch = [decoder.start(decoder.new_prefix(CacheOptions()), p, settings) for p in prompts]
        for sequence in batch:
            self.learner.watch(sequence)
        list(cycles(decoder, batch, count))
        for start, sequence in zip(starts, batch, strict=True):
            assert sequence.tokens == ids_of(letters(3 * start, 26))
            self.learner.take(sequence, retention or Retention())
        return sum(sequence.acceptance_length for sequence in batch) / count

    def idle(self):
        for _ in range(200):
            self.learner.step()
        return self.learner.status


def test_a_winner_is_swapped_in_and_stored_and_a_restart_goes_on_from_it(pair, caplog):
    serving = Serving(pair)
    before = serving.reply(15)
    assert (serving.idle().gain, stored_folders()) == (1, [])  # too few are held back to judge by
    serving.reply(1)
    with caplog.at_level(logging.INFO, "dflash2_mlx"):
        gain = serving.idle().gain
    assert gain > 1.5
    assert f"gives {gain:.2f} times" in caplog.text
    assert serving.reply(4) > 1.5 * before

    restarted = Serving(pair)
    assert restarted.learner.status.gain == gain
    assert restarted.reply(4) > 1.5 * before


def test_it_is_judged_on_replies_that_it_has_not_learned(pair, monkeypatch):
    learned, judged = set(), set()
    monkeypatch.setattr(Student, "step", lambda _, example, pace: learned.add(example))
    monkeypatch.setattr(Student, "accepted", lambda *call: judged.add(call[2]) or [[1]])
    serving = Serving(pair)
    serving.reply(16)
    assert (serving.idle().gain, stored_folders()) == (1, [])
    assert (len(learned), len(judged), learned & judged) == (12, 4, set())


@pytest.mark.parametrize(("made_by", "stays"), [("learn", False), ("tune", True)])
def test_a_loser_gives_way_to_the_stock_drafter(pair, monkeypatch, made_by, stays):
    tunable = Tunable(loaded(pair))
    factors = Student(tunable.drafter, tunable.proposer).factors
    tunable.adapter(factors, made_by, 1.3).write(tunable.pair.folder)
    monkeypatch.setattr(Student, "step", lambda *_: None)
    monkeypatch.setattr(Student, "accepted", lambda _, own, *rest: [[2 if own.tuning else 3]])
    serving = Serving(pair)
    assert serving.learner.status.gain == 1.3
    serving.reply(16)
    assert (serving.idle().gain, serving.decoder.drafter.tuning) == (1, None)
    assert bool(stored_folders()) == stays


def test_a_loser_that_was_named_by_its_folder_leaves_the_stored_one(pair, monkeypatch, tmp_path):
    tunable = Tunable(loaded(pair))
    factors = Student(tunable.drafter, tunable.proposer).factors
    tunable.adapter(factors, "learn", 1.3).write(tunable.pair.folder)
    tunable.adapter(factors, "tune", 1.2).write(tmp_path / "named")
    monkeypatch.setattr(Student, "step", lambda *_: None)
    monkeypatch.setattr(Student, "accepted", lambda _, own, *rest: [[2 if own.tuning else 3]])
    serving = Serving([*pair[:3], tmp_path / "named"])
    serving.reply(16)
    assert (serving.idle().gain, stored_folders()) == (1, [tunable.pair.folder])


@pytest.mark.parametrize(("is_beaten", "kept"), [(True, "learn"), (False, "tune")])
def test_a_winner_replaces_only_a_run_of_tune_that_it_has_beaten(
    pair, monkeypatch, is_beaten, kept
):
    serving = Serving(pair)
    tunable = serving.tunable
    factors = Student(tunable.drafter, tunable.proposer).factors
    tunable.adapter(factors, "tune", 1.3).write(tunable.pair.folder)  # while the server runs
    serving = Serving(pair) if is_beaten else serving
    lengths = iter([2] * (8 if is_beaten else 4) + [3] * 8)
    monkeypatch.setattr(Student, "step", lambda *_: None)
    monkeypatch.setattr(Student, "accepted", lambda *_: [[next(lengths)]])
    serving.reply(16)
    assert (serving.idle().gain, Adapter.read(tunable.pair.folder).made_by) == (1.5, kept)


def test_a_reply_that_comes_again_counts_once(pair):
    serving = Serving(pair)
    serving.reply(2)
    serving.next_start = 0
    serving.reply(3)
    assert serving.learner.status.replies == 3


def test_replies_stay_within_the_budget_and_only_with_consent(pair):
    serving, private, deleted = Serving(pair, 100_000), Retention(), Retention()
    private.is_off_disk = True
    serving.reply(2, private)
    assert serving.learner.status[1:] == (0, 0, 0, False)
    serving.reply(16, deleted)
    assert 80_000 < serving.learner.status.held_bytes <= 100_000
    deleted.delete()
    assert serving.idle()[1:] == (16, 0, 0, False)


def test_an_error_stops_the_learning_alone(pair, monkeypatch, caplog):
    monkeypatch.setattr(Student, "step", lambda *_: None)
    lengths = iter([1] * 4 + [2] * 4)
    monkeypatch.setattr(Student, "accepted", lambda *_: [[next(lengths)]])
    serving = Serving(pair)
    serving.reply(16)
    shutil.rmtree(pair[3])
    assert serving.idle()[3:] == (0, True)
    assert "Learning has stopped" in caplog.text
    serving.reply(1)
    assert serving.learner.status.held_bytes == 0


def test_the_engine_learns_only_while_idle_and_a_request_waits_one_step(pair, monkeypatch):
    monkeypatch.setattr(loop, "_LEARN_AFTER_SECONDS", 0)
    monkeypatch.setattr(rota, "_IDLE_SECONDS", 0.001)
    model, events, inside, go_on = loaded(pair), [], threading.Event(), threading.Event()

    def step(*_):
        events.append("step")
        inside.set()
        assert go_on.wait(60)

    def job(prompt="AB"):
        return Recorded(ids_of(prompt), on_update=lambda _: events.append("reply"))

    monkeypatch.setattr(Student, "step", step)
    with running(lambda: model.decoder, learner=Learner(Tunable(model), 10**8)) as engine:
        (private := job()).job.retention.is_off_disk = True
        private.on(engine)
        job("XY").on(engine)
        assert inside.wait(60)
        engine.submit([(waiting := job()).job])
        events.clear()
        go_on.set()
        assert waiting.wait().tokens == ids_of(letters(2, 12))
        assert events[: len(waiting.updates)] == ["reply"] * len(waiting.updates)
        wait_until(lambda: engine.status().learning.replies == 2)


def test_it_is_off_unless_asked_for_and_its_memory_is_set_aside(pair, capsys):
    plain, learns = (served_with(*pair, *flags) for flags in ([], ["--learn", "--learn-gb", 0.5]))
    assert (plain.engine.status().learning, learns.engine.status().learning.gain) == (None, 1)
    assert learns.engine.capacity.model_bytes - plain.engine.capacity.model_bytes > 0.5e9
    assert capsys.readouterr().err.count("can reveal their text") == 1
    for flags in (["--learn-gb", 1], ["--learn", "--no-draft"], ["--learn", "--no-tuned"]):
        with pytest.raises(DFlashError, match="--learn"):
            config_from(*flags)
