"""An agent's process: the check of its version, and its run, during which it has the terminal."""

import re
import shlex
import signal
import subprocess
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from ..errors import DFlashError
from ..system.interrupts import handling
from .setup import Setup

_ANSWER_SECONDS = 60


@contextmanager
def started(setup: Setup, inherited: Mapping[str, str]) -> Iterator[subprocess.Popen]:
    """Starts the agent, and ends it if the block is left while it still runs."""
    for path, text in setup.files.items():
        path.write_text(text, encoding="utf-8")
    kept = {name: value for name, value in inherited.items() if name not in setup.withheld}
    with (
        subprocess.Popen(setup.command, env=kept | setup.environment) as process,
        _signals_left_to(process),
    ):
        try:
            yield process
        finally:
            process.terminate()


def exit_code(process: subprocess.Popen) -> int:
    """Waits for the end, and gives what a shell would."""
    code = process.wait()
    return 128 - code if code < 0 else code


def as_script(setup: Setup) -> str:
    """The same start, as commands for a shell. Files hold the key, so they get a private folder."""
    paths = {str(path): f'"$folder"/{shlex.quote(path.name)}' for path in setup.files}
    lines = ["folder=$(mktemp -d) || exit", """trap 'rm -r "$folder"' EXIT"""] if paths else []
    for path, text in setup.files.items():
        lines.append(f"printf '%s\\n' {shlex.quote(text.strip())} > {paths[str(path)]}")
    lines += [f"unset {shlex.quote(name)}" for name in setup.withheld]
    lines += [f"export {name}={shlex.quote(value)}" for name, value in setup.environment.items()]
    command = " ".join(paths.get(each) or shlex.quote(each) for each in setup.command)
    return "\n".join(["(", *lines, command, ")"])


def _signals_left_to(process: subprocess.Popen) -> AbstractContextManager[None]:
    """The terminal sends the agent its Ctrl-C too, and there it may only stop a reply."""
    ignored = dict.fromkeys([signal.SIGINT, signal.SIGQUIT], lambda *_: None)
    passed_on = dict.fromkeys([signal.SIGTERM, signal.SIGHUP], lambda n, _: process.send_signal(n))
    return handling({**ignored, **passed_on})


def refuse_old_version(agent: str, row: dict[str, Any], inherited: Mapping[str, str]) -> None:
    """Refuses a version that is known to leave our server."""
    if "oldest" not in row:
        return
    oldest, remedy = row["oldest"], f"Install a newer one with: {row['install']}"
    try:
        answer = subprocess.run(
            [agent, "--version"],
            env=inherited,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_ANSWER_SECONDS,
        ).stdout
    except subprocess.TimeoutExpired:
        answer = ""
    found = re.search(r"\d+\.\d+\.\d+", answer)
    if not found:
        raise DFlashError(
            f"`{agent} --version` gives no version, and those before {oldest['version']} "
            f"{oldest['fault']}. {remedy}"
        )
    if _numbers(found[0]) < _numbers(oldest["version"]):
        raise DFlashError(
            f"{agent} {found[0]} is refused: versions before {oldest['version']} "
            f"{oldest['fault']}. {remedy}"
        )


def _numbers(version: str) -> list[int]:
    return [int(each) for each in version.split(".")]
