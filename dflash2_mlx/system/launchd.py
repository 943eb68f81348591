"""Our launchd agent: its property list, and loading and unloading it."""

import os
import plistlib
import subprocess
import time
from collections.abc import Mapping
from pathlib import Path

from ..errors import DFlashError
from .files import whole_file

LABEL = "local.dflash2-mlx"

_EXIT_SECONDS = 60  # for saving the prefix cache; launchd gives an agent no more
_POLL_SECONDS = 0.2


def plist_path() -> Path:
    return Path.home() / "Library/LaunchAgents" / f"{LABEL}.plist"


def plist_of(command: list[str], environment: Mapping[str, str]) -> bytes:
    """It names no file for stdout or stderr, as launchd would let that grow for ever."""
    agent = {
        "Label": LABEL,
        "ProgramArguments": command,
        "EnvironmentVariables": dict(environment),
        "RunAtLoad": True,
        "KeepAlive": {"SuccessfulExit": False},
        "ThrottleInterval": 30,
        "ExitTimeOut": _EXIT_SECONDS,
        "ProcessType": "Interactive",  # or macOS throttles its CPU and its disk
        "SoftResourceLimits": {"NumberOfFiles": 4096},  # from 256, and each client takes one
    }
    try:
        return plistlib.dumps(agent)
    except ValueError as error:
        raise DFlashError(f"A path or a variable cannot go in a plist: {error}.") from None


def installed_command() -> list[str]:
    try:
        return list(plistlib.loads(plist_path().read_bytes())["ProgramArguments"])
    except FileNotFoundError:
        raise DFlashError("The service is not installed. Run `dflash2 service install`.") from None
    except Exception:  # plistlib passes on whatever its parsers raise
        raise DFlashError(f"{plist_path()} is damaged. Run `dflash2 service install`.") from None


def write_plist(plist: bytes) -> None:
    plist_path().parent.mkdir(parents=True, exist_ok=True)
    with whole_file(plist_path()) as staged:
        staged.touch(mode=0o600)
        staged.write_bytes(plist)


def is_loaded() -> bool:
    return _launchctl("print", _service()).returncode == 0


def load() -> None:
    _launchctl("enable", _service())  # one that has been disabled would be refused
    if (result := _launchctl("bootstrap", _domain(), str(plist_path()))).returncode:
        raise DFlashError(
            f"launchd did not start the service ({_first_line(result)}). Run this without sudo, "
            "while logged in at the Mac's screen, and allow it in System Settings > Login Items."
        )


def unload() -> None:
    """Returns once the server has ended. `bootout` may return before, and until then launchd
    refuses to load it again."""
    result, deadline = _launchctl("bootout", _service()), time.monotonic() + _EXIT_SECONDS + 10
    while is_loaded():
        if time.monotonic() > deadline:
            raise DFlashError(
                f"launchd did not stop the service ({_first_line(result)}). "
                f"See `launchctl print {_service()}`."
            )
        time.sleep(_POLL_SECONDS)


def _domain() -> str:
    return f"gui/{os.getuid()}"


def _service() -> str:
    return f"{_domain()}/{LABEL}"


def _launchctl(*arguments: str) -> subprocess.CompletedProcess[str]:
    command = ["launchctl", *arguments]
    return subprocess.run(command, capture_output=True, text=True, errors="replace")


def _first_line(result: subprocess.CompletedProcess[str]) -> str:
    return result.stderr.strip().partition("\n")[0] or f"exit code {result.returncode}"
