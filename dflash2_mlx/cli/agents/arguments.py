"""The user's arguments for an agent: those that are refused, and those that join ours."""

import re
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from ...errors import DFlashError

# A name that no agent knows. For one of OpenAI's, Codex would speak another protocol.
MODEL = "dflash2"
_NAMES_OURS = re.compile(rf"((openai|{MODEL})/)?{MODEL}(:\w+)?")


class Option(NamedTuple):
    name: str
    value: str | None  # for an option that takes none, this is just the next argument
    places: range  # of both, among the arguments


def refuse_other_providers(agent: str, row: dict[str, Any], arguments: list[str]) -> None:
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


def taken_out(names: list[str], arguments: list[str]) -> tuple[list[str], list[str]]:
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
