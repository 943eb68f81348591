"""What the user brings to an agent, checked before a model is loaded for it: arguments, which are
refused or join ours, and Claude Code's settings."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import DFlashError

_RULE_FROM_ROOT = re.compile(r"(Read|Edit|MultiEdit|Write|NotebookEdit|Glob|Grep|Cd)\(/(?!/)")

# A name that no agent knows. For one of OpenAI's, Codex would speak another protocol.
MODEL = "dflash2"
_NAMES_OURS = re.compile(rf"((openai|{MODEL})/)?{MODEL}(:\w+)?")


class Given(NamedTuple):
    arguments: list[str]  # they follow ours
    settings: dict[str, Any]  # of Claude Code's --settings
    variables: dict[str, str]  # that the agent's own settings would add to its environment


NOTHING = Given([], {}, {})


def given_to(
    agent: str, row: dict[str, Any], arguments: list[str], inherited: Mapping[str, str]
) -> Given:
    _refuse_other_providers(agent, row, arguments)
    if agent == "claude":
        values, arguments = _taken_out(["--settings"], arguments)
        settings = _given_settings(values[-1]) if values else {}  # Claude Code too reads the last
        return Given(arguments, settings, _stored_variables(inherited) | settings.get("env", {}))
    if agent == "codex":
        # In some versions, a -c after a subcommand drops every -c before it.
        values, arguments = _taken_out(row["config_options"], arguments)
        if not _has_codex_plugins(inherited):
            values.insert(0, "features.plugins=false")
        arguments = [part for value in values for part in ("-c", value)] + arguments
    return Given(arguments, {}, {})


def _has_codex_plugins(inherited: Mapping[str, str]) -> bool:
    """With plugins on, Codex fetches their catalogue. But a user's plugin may guard commands."""
    home = Path(inherited.get("CODEX_HOME") or Path.home() / ".codex")
    return any(home.glob("plugins/cache/*/*"))


def _given_settings(value: str) -> dict[str, Any]:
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


def _stored_variables(inherited: Mapping[str, str]) -> dict[str, str]:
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


class Option(NamedTuple):
    name: str
    value: str | None  # for an option that takes none, this is just the next argument
    places: range  # of both, among the arguments


def _refuse_other_providers(agent: str, row: dict[str, Any], arguments: list[str]) -> None:
    for name, value, _ in _options(arguments):
        if matches(name, row.get("refused_options", [])):
            raise _refusal(agent, name)
        if matches(name, row.get("model_options", [])) and not _NAMES_OURS.fullmatch(value or ""):
            raise _refusal(agent, f"{name} {value or ''}".strip())
        if name in row.get("config_options", []):
            key = (value or "").partition("=")[0].strip()
            if matches(key.partition(".")[0].strip("\"' "), row["refused_keys"]):
                raise _refusal(agent, f"{name} {key}")
    for word in _possible_commands(arguments):
        if word in row.get("refused_commands", []):
            raise _refusal(agent, word)


def _taken_out(names: list[str], arguments: list[str]) -> tuple[list[str], list[str]]:
    """The values of the options with these names, and the other arguments."""
    values, taken = [], set[int]()
    for name, value, places in _options(arguments):
        if name in names:
            if value is None:
                raise DFlashError(f"{name} needs a value.")
            values.append(value)
            taken.update(places)
    return values, [each for place, each in enumerate(arguments) if place not in taken]


def matches(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def _options(arguments: list[str]) -> Iterator[Option]:
    """Reads `--name value`, `--name=value`, `-n value`, `-n=value` and `-nvalue`, up to `--`."""
    for place, argument in enumerate(arguments):
        if argument == "--":
            return
        joined = re.fullmatch(r"(--[^=]+)=(.*)", argument, re.DOTALL) or re.fullmatch(
            r"(-\w)=?(.+)", argument, re.DOTALL
        )
        if joined:
            yield Option(joined[1], joined[2], range(place, place + 1))
        elif argument.startswith("-"):
            following = arguments[place + 1] if place + 1 < len(arguments) else None
            yield Option(argument, following, range(place, place + 2))


def _possible_commands(arguments: list[str]) -> Iterator[str]:
    """The words up to the first that cannot be an option's value."""
    may_be_value = False
    for argument in arguments:
        if argument == "--":
            return
        if not argument.startswith("-"):
            yield argument
            if not may_be_value:
                return
        may_be_value = argument.startswith("-") and "=" not in argument


def _refusal(agent: str, argument: str) -> DFlashError:
    return DFlashError(
        f"`{argument}` is refused: it would take {agent} to another model or service, or undo a "
        f"setting that keeps it on this server. Drop it, or run {agent} without `dflash2 launch`."
    )
