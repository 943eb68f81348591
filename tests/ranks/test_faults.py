"""A rank that dies, stalls or raises ends all ranks, and is named."""

import signal
import sys

import pytest

from tests.ranks.harness import ranks_running, script
from tests.support.soak import SOAK, sized

soak_only = pytest.mark.skipif(not SOAK, reason="it waits for a limit: set DFLASH2_SOAK")
SAID = {
    "kill": "is gone",
    "stop": "has stopped answering",
    "hang": "has stalled",
    "raise": "failed: ZeroDivisionError",
}
MORE = [
    (2, "1 read kill", []),
    (2, "1 read stop", []),
    (2, "1 verify stop", ["--pipeline"]),
    (2, "1 read raise", ["--pipeline"]),
    (2, "1 verify hang", []),
    (2, "0 verify hang", ["--pipeline"]),
    (2, "0 verify raise", []),
    (2, "0 read kill", []),
    (2, "0 verify stop", []),
    (3, "2 read kill", ["--pipeline"]),
    (3, "2 verify hang", ["--pipeline"]),
    (3, "1 read stop", ["--pipeline"]),
]


@pytest.fixture
def generate(pair_flags):
    return ["generate", *pair_flags, "--prompt", "Hi", "-m", "12", "--prefill-step-size", "4"]


def assert_all_end(count, fault, command, env):
    """Gives what rank 0 has printed of its reply."""
    culprit, _, action = fault.split()
    with ranks_running(count, *script("tests.ranks.faulty"), *command, env=env) as ranks:
        ranks.printed("Fault", int(culprit))
        stopped = int(culprit) if action == "stop" else None
        assert all(ranks.codes(60, but=stopped)), ranks.logs
        witness = int(culprit == "0" and action in ("kill", "stop"))
        assert f"error: Rank {culprit} {SAID[action]}" in ranks.err(witness), ranks.logs
        assert "Traceback" not in ranks.logs
        if stopped is not None:
            ranks.processes[stopped].send_signal(signal.SIGCONT)
            assert all(ranks.codes(20))
        return ranks.out().replace("Fault\n", "").removesuffix("\n")


@pytest.mark.parametrize(
    ("count", "fault", "flags"), [(2, "1 verify kill", []), *sized([], soak=MORE)]
)
def test_a_fault_ends_all_ranks(count, fault, flags, generate, dflash2):
    limit = {"LIMIT": "6"} if fault.endswith(("stop", "hang")) else {}
    printed = assert_all_end(count, fault, generate + flags, {"FAULT": fault} | limit)
    assert dflash2(*generate)[1].startswith(printed)


@soak_only
@pytest.mark.parametrize("fault", ["1 read hang", "0 verify stop"])
def test_the_real_limits_are_within_a_minute(fault, generate):
    assert_all_end(2, fault, generate, {"FAULT": fault})


@soak_only
def test_a_rank_that_never_comes_is_not_awaited_for_ever(generate):
    code = "import os, dflash2_mlx.cli.main as cli; int(os.environ['MLX_RANK']) or cli.main()"
    with ranks_running(2, sys.executable, "-c", code, *generate) as ranks:
        ranks.printed("Waiting up to 55 seconds")
        assert ranks.codes(60)[0]


@soak_only
@pytest.mark.parametrize("fault", ["1 read dawdle", "1 load dawdle"])
def test_a_chunk_and_a_load_may_take_longer_than_a_stall(fault, generate, dflash2):
    env = {"FAULT": fault, "LIMIT": "6"}  # half of that, four times
    with ranks_running(2, *script("tests.ranks.faulty"), *generate, env=env) as ranks:
        assert ranks.succeed() == dflash2(*generate)[1]
        assert ranks.out(1) == "Fault\n"
