"""The user's settings for Claude Code, as far as ours must take them into account."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from ...errors import DFlashError

_RULE_FROM_ROOT = re.compile(r"(Read|Edit|MultiEdit|Write|NotebookEdit|Glob|Grep|Cd)\(/(?!/)")


def given_settings(value: str) -> dict[str, Any]:
    """What `--settings VALUE` holds, in a form that means the same in a file elsewhere."""
    is_inline = value.lstrip().startswith("{")
    try:
        settings = _parsed(value if is_inline else Path(value).read_text(encoding="utf-8-sig"))
        _anchor_paths(settings, Path.cwd() if is_inline else Path(value).resolve().parent)
    except (OSError, ValueError, TypeError, AttributeError) as error:
        raise DFlashError(
            f"--settings cannot be read: {error}. Give Claude Code's settings, as JSON or a file."
        ) from None
    return settings


def stored_variables(inherited: Mapping[str, str]) -> dict[str, str]:
    """The `env` of the user's and the project's files, which Claude Code adds to its own."""
    home = Path(inherited.get("HOME") or Path.home())
    chosen = inherited.get("CLAUDE_CONFIG_DIR")
    variables: dict[str, str] = {}
    for path in (
        Path(chosen or home, ".claude.json"),
        Path(chosen or home / ".claude", "settings.json"),
        Path(".claude/settings.json"),
        Path(".claude/settings.local.json"),
    ):
        with suppress(OSError, ValueError):  # Claude Code passes over such a file too
            variables |= _parsed(path.read_text(encoding="utf-8-sig"))["env"]
    return variables


def _parsed(text: str) -> dict[str, Any]:
    settings = json.loads(text)
    if not (isinstance(settings, dict) and isinstance(settings.get("env", {}), dict)):
        raise ValueError("the settings and their `env` must be objects")
    variables = settings.get("env", {}).items()
    return settings | {"env": {k: v if isinstance(v, str) else json.dumps(v) for k, v in variables}}


def _anchor_paths(settings: dict[str, Any], root: Path) -> None:
    """`Read(/x)` and the sandbox's `./x` start at the file's folder. `//` starts a whole path."""
    permissions = settings.get("permissions", {})
    escaped = re.sub(r"[][*?\\()]", r"\\\g<0>", str(root).rstrip("/"))
    for kind in permissions.keys() & {"allow", "ask", "deny"}:
        permissions[kind] = [
            f"{start[1]}(/{escaped}/{rule[start.end() :]}"
            if (start := _RULE_FROM_ROOT.match(rule))
            else rule
            for rule in permissions[kind]
        ]
    filesystem = settings.get("sandbox", {}).get("filesystem", {})
    for kind in filesystem.keys() & {"allowRead", "allowWrite", "denyRead", "denyWrite"}:
        filesystem[kind] = [
            path if path.startswith(("/", "~")) else str(root / path) for path in filesystem[kind]
        ]
