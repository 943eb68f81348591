"""The commands, started on several ranks."""

import json
import os
import shutil
import signal
import subprocess
import sys
from importlib.metadata import requires
from pathlib import Path

import pytest

from tests.ranks.harness import DFLASH2, PATIENCE, ROOT, free_ports, ranks_running, script
from tests.support.soak import SOAK

pytestmark = pytest.mark.skipif(not SOAK, reason="each starts several ranks: set DFLASH2_SOAK")
HELLO = ["--prompt", "Hello", "--max-tokens", "24"]


@pytest.mark.parametrize("flags", [[], ["--pipeline"]])
def test_generate_through_the_real_launcher(flags, dflash2, pair_flags):
    command = ["generate", *map(str, pair_flags), *HELLO]
    launcher = [Path(sys.executable).with_name("mlx.launch"), "--backend", "ring", "-n", "2"]
    launcher += ["--hosts", "127.0.0.1", "--starting-port", str(free_ports(1)[0]), "--"]
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen(
        [*launcher, *DFLASH2, *command, *flags],
        **pipes,
        text=True,
        cwd=ROOT,
        env=os.environ | {"MLX_DISABLE_COMPILE": "1"},  # both would compile in one folder
        start_new_session=True,
    ) as process:
        try:
            out, err = process.communicate(timeout=PATIENCE)
        except BaseException:
            os.killpg(process.pid, signal.SIGKILL)
            raise
    assert out == dflash2(*command)[1], err
    assert "Node with rank" not in err  # as it says of any that has failed
    assert err.count("2 ranks") == 1
    assert ("--pipeline should be faster" in err) == (not flags)


def test_ctrl_c_stops_a_chats_reply_and_idling_is_no_stall(pair_flags):
    command = [*script("tests.ranks.faulty"), "chat", *pair_flags, "-m", "20"]
    with ranks_running(2, *command, env={"FAULT": "1 verify dawdle", "LIMIT": "6"}) as ranks:
        leader = ranks.processes[0]

        def enter(line):
            for each in ranks.processes:  # as the launcher does
                each.stdin.write(f"{line}\n".encode())
                each.stdin.flush()

        enter("Hello")
        ranks.printed("Fault", 1)
        for each in ranks.processes:  # as a terminal does
            each.send_signal(signal.SIGINT)
        assert int(ranks.printed(r"(\d+) tokens at")[1]) < 20
        with pytest.raises(subprocess.TimeoutExpired):
            leader.wait(12)
        enter("Again")
        ranks.printed(r"\n20 tokens at")
        enter("q")
        ranks.succeed()


@pytest.mark.parametrize(
    ("mode", "arms"),
    [
        (["--loops", "plain", "walk", "copy"], {"undrafted", "walk 4", "copy"}),
        (["--clients", "2"], {"one at a time", "undrafted batch", "batch"}),
        (["--server", "--context", "200"], set()),
    ],
)
def test_bench_runs_the_loops_that_need_no_whole_model(mode, arms, pair_flags, tmp_path):
    (prompts := tmp_path / "prompts.jsonl").write_text('{"prompt": "Hi"}\n')
    flags = [*mode, "--prompts", prompts, "--max-tokens", "4", "--repeats", "1"]
    with ranks_running(
        2, *DFLASH2, "bench", *pair_flags, *flags, "--json", tmp_path / "j"
    ) as ranks:
        ranks.succeed()
    saved = json.loads((tmp_path / "j").read_text())
    assert {row["arm"] for row in saved.get("rows", [])} == arms
    assert saved["setting"]["ranks"] == 2


def refusal(*flags, own):
    with ranks_running(2, *DFLASH2, "generate", *HELLO, *flags, own=own) as ranks:
        assert ranks.codes() == [1, 1], ranks.logs
        assert "Traceback" not in ranks.logs and not ranks.out()
        return ranks.err()


def test_other_flags_are_refused_by_name(pair_flags):
    error = refusal(*pair_flags, own=lambda rank: ["--kv-bits", "8"] * rank)
    assert "Rank 1 differs from rank 0 in --kv-bits: it has 8, and rank 0 has None" in error


def test_a_settings_file_chooses_the_pipeline_and_must_agree(pair_flags, tmp_path):
    (settings := tmp_path / "config.toml").write_text("pipeline = true\n")
    command = [*DFLASH2, "serve", "--port", "0", *pair_flags]
    with ranks_running(2, *command, own=lambda rank: ["--config", settings] * rank) as ranks:
        assert ranks.codes() == [1, 1]
        assert "in --pipeline: it has True, and rank 0 has False" in ranks.err()


def test_a_prompt_from_standard_input_is_refused(pair_flags):
    assert "never ends its input" in refusal(*pair_flags, "--prompt", "-", own=lambda _: [])


def test_one_other_bit_in_the_weights_is_refused(target_folder, tmp_path):
    folders = [target_folder, shutil.copytree(target_folder, tmp_path / "other")]
    weights = bytearray((path := folders[1] / "model.safetensors").read_bytes())
    weights[-5000] ^= 1
    path.write_bytes(weights)
    error = refusal(own=lambda rank: ["--model", folders[rank]])
    assert "Rank 1 differs from rank 0 in the file model.safetensors" in error


def test_another_version_is_refused(pair_flags, tmp_path):
    (found_first := tmp_path / "dflash2_mlx-99.dist-info").mkdir()
    needs = "".join(f"Requires-Dist: {each}\n" for each in requires("dflash2-mlx"))
    (found_first / "METADATA").write_text(f"Name: dflash2-mlx\nVersion: 99\n{needs}")
    code = f"""if True:
        import os, sys
        if os.environ["MLX_RANK"] == "1":
            sys.path.insert(0, "{tmp_path}")
        from dflash2_mlx.cli.main import main
        sys.exit(main())"""
    with ranks_running(2, sys.executable, "-c", code, "generate", *HELLO, *pair_flags) as ranks:
        assert ranks.codes() == [1, 1], ranks.logs
        assert "in the version of dflash2-mlx: it has 99" in ranks.err()


@pytest.mark.parametrize("culprit", [0, 1])
def test_an_error_in_one_ranks_load_ends_all(culprit, target_folder, tmp_path):
    error = refusal(own=lambda rank: ["--model", tmp_path if rank == culprit else target_folder])
    assert "config.json" in error and ("Rank 1 failed: " in error) == bool(culprit)
