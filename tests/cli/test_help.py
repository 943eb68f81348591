"""The examples in `--help`, and completion in real shells."""

import os
import pty
import select
import shlex
import shutil
import subprocess
from itertools import takewhile

import pytest

from dflash2_mlx.cli.parser import build_parser, parse

COMMANDS = build_parser()._subparsers._group_actions[0].choices


@pytest.mark.parametrize("command", COMMANDS)
def test_help_ends_with_examples_that_parse(dflash2, monkeypatch, command):
    monkeypatch.setenv("COLUMNS", "40")
    examples = dflash2(command, "--help")[1].partition("\nexamples:\n")[2].splitlines()
    assert examples
    for example in examples:
        program, *words = takewhile(lambda word: word not in ("<", ">"), shlex.split(example))
        assert (program, parse(words).command) == ("dflash2", command)


COMPLETED = {
    "gene": "generate",
    "serve --idle-unl": "serve --idle-unload",
    "chat --dtype bf": "chat --dtype bfloat16",
    "launch ai": "launch aider",
    "serve --config sett": "serve --config settings.toml",
}
# Each gets the script in the working folder, and a `dflash2` that notes its arguments.
SHELLS = {
    "bash": (["--norc", "-i"], 'source _dflash2; dflash2() { echo "$*" >> ran; }'),
    "zsh": (
        ["-f", "-i"],
        'fpath=($PWD $fpath); autoload compinit; compinit -uD; dflash2() { echo "$*" >> ran; }',
    ),
}


@pytest.fixture
def folder_for(dflash2, tmp_path):
    def prepare(shell):
        if not shutil.which(shell):
            pytest.skip(f"{shell} is not installed")
        (tmp_path / "_dflash2").write_text(dflash2("completion", shell)[1])
        (tmp_path / "settings.toml").touch()
        return {"cwd": tmp_path, "env": {"PATH": os.environ["PATH"], "HOME": str(tmp_path)}}

    return prepare


@pytest.mark.parametrize("shell", SHELLS)
def test_the_tab_key(folder_for, tmp_path, shell):
    flags, setup = SHELLS[shell]
    place = folder_for(shell)
    keyboard, terminal = pty.openpty()
    streams = dict.fromkeys(["stdin", "stdout", "stderr"], terminal)
    with subprocess.Popen([shell, *flags], start_new_session=True, **place, **streams) as process:
        try:
            # Each line waits for the prompt, as a tab that is typed ahead may be taken as text.
            for line in [f"PS1=rea''dy; {setup}", *(f"dflash2 {start}\t" for start in COMPLETED)]:
                os.write(keyboard, f"{line}\n".encode())
                shown = b""
                while b"ready" not in shown.partition(b"\n")[2]:
                    assert select.select([keyboard], [], [], 60)[0], shown
                    shown += os.read(keyboard, 4096)
        finally:
            process.kill()
            os.close(keyboard)
            os.close(terminal)
    assert (tmp_path / "ran").read_text().splitlines() == list(COMPLETED.values())


def test_fish(folder_for):
    script = "source _dflash2; for line in $argv; complete -C $line; end"
    command = ["fish", "--no-config", "-c", script, *(f"dflash2 {start}" for start in COMPLETED)]
    out = subprocess.check_output(command, text=True, **folder_for("fish"))
    offered = [line.partition("\t")[0] for line in out.splitlines()]
    assert offered == [line.split()[-1] for line in COMPLETED.values()]
