from importlib.util import find_spec

import pytest
from rich.console import Console

from dflash2_mlx.tools.bench.arms import Arm
from dflash2_mlx.tools.bench.measure import Run, measure
from dflash2_mlx.tools.bench.prompts import Prompt
from dflash2_mlx.tools.bench.report import table


def rows_of(text):
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in text.splitlines()]
    return [row for row in rows if row][2:]


def test_the_arms_are_interleaved_and_take_turns_going_first():
    arms = [Arm(name, lambda *_: iter([([1], 0), ([2, 3], 1)])) for name in "ab"]
    runs = list(measure(arms, [Prompt("code", [1])] * 2, max_tokens=3, repeats=2))
    assert "".join(run.arm for run in runs) == "abbabaab"
    assert {(tuple(run.tokens), run.cycles) for run in runs} == {((1, 2, 3), 1)}


def test_the_tables_arithmetic():
    runs = [
        Run("plain", "code", 0, [1] * 11, 10, 0.5, 2.0),
        Run("ours", "code", 0, [1] * 11, 2, 0.25, 0.5),
        Run("plain", "code", 1, [1] * 21, 20, 0.5, 4.0),
        Run("ours", "code", 1, [2] * 21, 8, 0.75, 1.5),
    ]
    console = Console(width=120)
    with console.capture() as captured:
        console.print(table(runs, ["plain", "ours"]))
    assert rows_of(captured.get()) == [
        ["code", "plain", "5.0", "1.00", "1.00", "0.50 s", "2/2"],
        ["code", "ours", "15.0", "3.00", "3.00", "0.50 s", "1/2"],
    ]


def test_the_command(dflash2, pair_flags):
    code, out, _ = dflash2("bench", *pair_flags, "--tasks", "code", "-m", 4, "--repeats", 1)
    assert code == 0
    assert [(row[1], row[-1]) for row in rows_of(out)[:2]] == [
        ("mlx-lm", "4/4"),
        ("dflash2, block 4", "4/4"),
    ]


@pytest.mark.skipif(find_spec("dflash") is None, reason="z-lab's dflash package is not installed")
def test_the_official_arm_drafts_as_we_do(dflash2, small_target_folder):
    _, out, _ = dflash2("bench", "--tasks", "chat", "-m", 16, "--repeats", 1)
    _, ours, official = rows_of(out)
    assert (official[4], official[-1]) == (ours[4], "4/4")
