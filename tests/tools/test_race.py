"""`dflash2 bench` with several drafters."""

import json
import weakref

import mlx.nn as nn
import pytest

from dflash2_mlx import DFlashError
from dflash2_mlx.drafter.formats.checkpoint import Checkpoint
from dflash2_mlx.loading import load
from dflash2_mlx.system.memory import weight_bytes
from dflash2_mlx.tools.bench import anatomy, benchmark, loops, passes
from dflash2_mlx.tools.bench.measure import Run
from dflash2_mlx.tools.bench.race import find_winners, short_labels
from dflash2_mlx.tools.bench.report import winner_lines
from dflash2_mlx.tools.bench.summary import summarise
from tests.support.tiny import as_dflash1, save_drafter, save_target

pytestmark = pytest.mark.usefixtures("probed_once")

BRIEF = ["--tasks", "code", "--limit", 1, "-m", 6, "--repeats", 2, "--sampling", "greedy"]
MARKUP = "[bold]b:smile:"
DRAFTERS = {"a: walk": "a", "a: auto": "a", "b: auto": "b"}


@pytest.fixture(autouse=True)
def few_rounds(monkeypatch):
    monkeypatch.setattr(anatomy, "_ROUNDS", 1)
    monkeypatch.setattr(anatomy, "_CONTEXTS", (8, 16))
    monkeypatch.setattr(passes, "_ROWS", (1,))


@pytest.fixture
def race_flags(tmp_path):
    """Two drafters that differ in their kind, their block and the layers that they read."""
    first = save_drafter(tmp_path / "a")
    second = save_drafter(tmp_path / MARKUP, **as_dflash1(block_size=3, target_layer_ids=[1]))
    return ["--model", save_target(tmp_path / "target", "qwen3"), "--draft-model", first, second]


@pytest.fixture
def no_weights(monkeypatch):
    def fail(*_, **__):
        pytest.fail("weights were read")

    monkeypatch.setattr(load, "open_target", fail)
    monkeypatch.setattr(Checkpoint, "load", fail)


def judge(speeds):
    """The winners and the last line, for each arm's tokens a second on each prompt."""
    runs = [
        Run(arm, "code", "greedy", prompt, [], 100 if rate else 0, 1, 0, rate and 100 / rate, 0)
        for arm, rates in speeds.items()
        for prompt, rate in enumerate(rates)
    ]
    rows = summarise(runs, list(speeds))
    winners = find_winners(rows, runs, DRAFTERS)
    return winners, winner_lines(rows, winners)[-1]


def test_the_lead_is_over_another_drafter_and_a_slow_prompt_is_not_noise():
    speeds = {"mlx-lm": [5, 5], "a: walk": [11, 44], "a: auto": [12, 48], "b: auto": [10, 40]}
    (winner,), line = judge(speeds)
    assert (winner.drafter, winner.runner_up, winner.clear) == ("a", "b: auto", True)
    assert line == "- code, greedy: a: auto at 19.2 tokens/s, 20.0% over b: auto."


def test_a_lead_within_the_noise():
    (winner,), line = judge({"a: auto": [10] * 4, "b: auto": [9, 12, 9, 12]})
    assert (winner.drafter, winner.clear) == ("b", False)
    assert line.endswith("2.9% over a: auto. That is within this run's noise of 30.2%.")


def test_one_run_gives_no_clear_winner():
    (winner,), line = judge({"a: auto": [10], "b: auto": [30]})
    assert (winner.noise, winner.clear, "raise --repeats" in line) == (None, False, True)


def test_plain_decoding_can_win():
    (winner,), line = judge({"mlx-lm": [10, 10], "a: auto": [8, 8], "b: auto": [5, 5]})
    assert (winner.arm, winner.drafter) == ("mlx-lm", None)
    assert "plain decoding at 10.0 tokens/s, 25.0% over a: auto. No drafter was faster." in line


def test_replies_that_end_at_once_have_no_winner():
    winners, line = judge({"a: auto": [0, 0], "b: auto": [0, 0]})
    assert (winners, "too soon" in line) == ([], True)
    assert judge({"a: auto": [0, 10], "b: auto": [20, 20]})[0][0].noise is None


def test_each_task_and_sampling_has_its_own_winner():
    fastest = {("code", "greedy"): "a", ("chat", "greedy"): "b", ("code", "sampled"): "b"}
    runs = [
        Run(f"{label}: auto", *group, 0, [], 10, 1, 0, 1 if label == best else 2, 0)
        for group, best in fastest.items()
        for label in "ab"
    ]
    winners = find_winners(summarise(runs, ["a: auto", "b: auto"]), runs, DRAFTERS)
    assert [((w.task, w.sampling), w.drafter) for w in winners] == list(fastest.items())


@pytest.mark.parametrize(
    ("names", "labels"),
    [
        (["x/one", "y/two/", "mtp"], ["one", "two", "mtp"]),
        (["x/one", "y/one", "y/two"], ["x/one", "y/one", "two"]),
        (["x/one", "x/one@refs/pr/1"], ["one", "one@refs/pr/1"]),
        (["mtp", "x/one/mtp"], ["mtp", "one/mtp"]),
    ],
)
def test_labels(names, labels):
    assert short_labels(names) == labels


def test_a_folder_is_one_drafter_however_it_is_spelled(tmp_path, monkeypatch):
    (tmp_path / "a").mkdir()
    (tmp_path / "link").symlink_to(tmp_path / "a")
    monkeypatch.chdir(tmp_path / "a")
    assert short_labels([".", "x/b"]) == ["a", "b"]
    for other in (".", "../a/", "../link"):
        with pytest.raises(DFlashError, match="twice"):
            short_labels([".", "x/b", other])


def test_the_race(dflash2, race_flags, tmp_path):
    flags = ["--loops", "plain", "walk", "auto", "copy"]
    code, out, _ = dflash2("bench", *race_flags, *BRIEF, *flags, "--json", tmp_path / "out")
    saved = json.loads((tmp_path / "out").read_text())
    arms = ["mlx-lm", "a: walk 4", f"{MARKUP}: walk 3", "a: auto", f"{MARKUP}: auto", "copy"]
    assert code == 0
    assert [(row["arm"], row["same_text"]) for row in saved["rows"]] == [(a, 2) for a in arms]
    assert [run["arm"] for run in saved["runs"]] == arms + arms[1:] + arms[:1]
    assert all(f"| {text} " in out for text in [*arms, "a: cycle", f"{MARKUP}: position"])
    assert out.splitlines()[-2] == "The fastest for each task:"
    assert [winner["task"] for winner in saved["winners"]] == ["code"]
    assert [(each["label"], each["arms"], each["block_size"]) for each in saved["drafters"]] == [
        ("a", arms[1:5:2], 4),
        (MARKUP, arms[2:5:2], 3),
    ]

    _, out, _ = dflash2("bench", *race_flags[:-1], *BRIEF, "--json", tmp_path / "out")
    alone = json.loads((tmp_path / "out").read_text())
    dissection = saved["drafters"][0].keys() - {"label", "arms"}
    assert saved.keys() | dissection == alone.keys() | {"winners", "drafters"}
    assert ("winners" in alone, "fastest" in out, "a: " in out) == (False, False, False)
    assert alone["flags"]["draft_model"] == [str(race_flags[-2])]


def test_memory_counts_every_drafter_and_the_passes_keep_one(dflash2, race_flags, monkeypatch):
    warned, loaded, alive, read = [], [], [], load.Opened.read

    def watched(opened):
        drafters = read(opened)
        assert warned == [weight_bytes(opened.network, *drafters)]
        loaded.extend(map(weakref.ref, drafters))
        return drafters

    def can_fill(_):
        alive.extend(isinstance(drafter(), nn.Module) for drafter in loaded)
        return False

    monkeypatch.setattr(load, "warn_if_too_large", warned.append)
    monkeypatch.setattr(load.Opened, "read", watched)
    monkeypatch.setattr(benchmark, "can_fill_with_noise", can_fill)
    assert dflash2("bench", *race_flags, *BRIEF, "--loops", "walk")[0] == 0
    assert alive == [True, False]


def test_another_kind_of_drafter_skips_what_is_for_dflash(dflash2, race_flags, monkeypatch):
    def official_arm(decoder, tokenizer, size):
        return loops.our_arm(decoder, tokenizer, size, "tree")

    monkeypatch.setattr(loops, "is_dflash", lambda drafter: drafter.config.block_size == 3)
    monkeypatch.setattr(loops, "find_spec", lambda name: name)
    monkeypatch.setattr(loops, "official_arm", official_arm)
    code, out, err = dflash2("bench", *race_flags, *BRIEF)
    assert code == 0
    assert "a: The official loop is left out: it runs only DFlash drafters." in err
    assert "a: The tables of phases and positions are left out" in err
    assert all(part in out for part in ("a: auto", f"{MARKUP}: tree 3", f"{MARKUP}: cycle"))
    assert not any(part in out for part in ("a: tree", "a: cycle"))
    code, _, err = dflash2("bench", *race_flags, *BRIEF, "--loops", "plain", "official")
    assert (code, "a: The official loop is this drafter's only one" in err) == (1, True)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--server"], "--server cannot race"),
        (["--clients", 2], "--clients cannot race"),
        (["--passes"], "--passes cannot race"),
        (["--loops", "plain", "copy"], "nothing to race"),
        (["--draft-model", "x/a"], "names x/a twice"),
    ],
)
def test_what_cannot_race_is_refused(dflash2, hub, no_weights, flags, message):
    code, _, err = dflash2("bench", "--draft-model", "x/a", "x/b", *flags)
    assert (code, message in err) == (1, True)


def test_the_last_drafter_is_checked_before_any_weights(dflash2, race_flags, no_weights, tmp_path):
    unfit = save_drafter(tmp_path / "unfit", hidden_size=128)
    damaged = save_drafter(tmp_path / "damaged")
    (damaged / "model.safetensors").write_bytes(b"")
    for last in (unfit, damaged, tmp_path / "absent"):
        code, _, err = dflash2("bench", *race_flags, last)
        assert (code, str(last) in err) == (1, True)


def test_other_commands_take_one_drafter(dflash2, race_flags):
    code, _, err = dflash2("generate", "-p", "hi", *race_flags)
    assert (code, "unrecognized arguments" in err) == (2, True)
