"""Refusing a version of an agent that is known to leave our server."""

import re
import subprocess
from collections.abc import Mapping
from typing import Any

from ...errors import DFlashError

_ANSWER_SECONDS = 60


def refuse_old_version(agent: str, row: dict[str, Any], inherited: Mapping[str, str]) -> None:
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
