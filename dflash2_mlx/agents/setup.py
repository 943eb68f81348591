"""An agent's row in `agents.toml`, filled in for one server."""

import json
import tomllib
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from string import Template
from typing import Any, NamedTuple

from ..config import EFFORTS
from ..errors import DFlashError
from .given import MODEL, NOTHING, Given, matches

_PATIENCE_SECONDS = 3600  # a long prompt can take many minutes to read
_LONGEST_REPLY = 32_000  # tokens; agents keep this much of the context free


class Server(NamedTuple):
    """What an agent must know of the server."""

    host: str
    url: str  # without /v1
    key: str | None
    max_context: int
    efforts: list[str]
    default_effort: str | None
    reads_images: bool = False
    model: str = MODEL
    small_model: str | None = None  # for titles and the like


class Setup(NamedTuple):
    """How to start an agent."""

    command: list[str]
    environment: dict[str, str]  # on top of the user's
    withheld: list[str]  # the user's variables that the agent does not get
    files: dict[Path, str]


@cache
def rows() -> dict[str, dict[str, Any]]:
    return tomllib.loads(Path(__file__).with_name("agents.toml").read_text(encoding="utf-8"))


def setup_for(
    agent: str, server: Server, folder: Path, inherited: Mapping[str, str], given: Given = NOTHING
) -> Setup:
    """`folder` is where its files will be, and `inherited` is the user's environment."""
    row = rows()[agent]
    values = _values(row, server) | {"folder": str(folder)}
    users = {**inherited, **given.variables}
    environment = {
        name: _variable(name, value, inherited)
        for name, value in _filled(row.get("environment", {}), values).items()
    } | _without_proxy(server.host, users)
    withheld = [name for name in sorted(users.keys() - environment) if _is_withheld(name, row)]
    # A variable in a file of the user's cannot be removed, only overridden.
    blanks = {name: "" for name in withheld if name in given.variables}
    contents = _filled(row.get("files", {}), values | {"environment": blanks | environment})
    files = {folder / name: _text(_merged(given.settings, each)) for name, each in contents.items()}
    command = [agent]
    for group in row.get("arguments", []):
        with suppress(KeyError):
            command += [Template(each).substitute(values) for each in group]
    return Setup(command + given.arguments, environment, withheld, files)


def _is_withheld(name: str, row: dict[str, Any]) -> bool:
    return matches(name, row.get("withheld", [])) and not matches(name, row.get("passed", []))


def _values(row: dict[str, Any], server: Server) -> dict[str, Any]:
    inputs = ["text", "image"] if server.reads_images else ["text"]
    values = {
        "url": server.url,
        "key": server.key or "none",  # without one, some agents would send the user's real key
        "model": server.model,
        "small": server.small_model,
        "small_or_model": server.small_model or server.model,
        "context": server.max_context,
        "output": min(_LONGEST_REPLY, server.max_context // 4),
        "patience": 1000 * _PATIENCE_SECONDS,
        "patience_seconds": _PATIENCE_SECONDS,
        "reasons": bool(server.efforts),
        "inputs": inputs,
        "modalities": {"input": inputs, "output": ["text"]} if server.reads_images else None,
        "effort": row.get("efforts", {}).get(server.default_effort),
        "no_thinking": 0 if server.default_effort == "none" else None,
        **{f"has_{level}": level for level in EFFORTS if level in server.efforts},
    }
    return {name: value for name, value in values.items() if value is not None}


def _filled(data: Any, values: dict[str, Any]) -> Any:
    """A string that is one placeholder takes its value's type. KeyError if it has no value."""
    if isinstance(data, list):
        return [_filled(each, values) for each in data]
    if isinstance(data, dict):
        table = {}
        for name, each in data.items():
            with suppress(KeyError):
                if (value := _filled(each, values)) != {}:
                    table[_filled(name, values)] = value
        return table
    if not isinstance(data, str):
        return data
    if data.startswith("$") and data[1:].isidentifier():
        return values[data[1:]]
    return Template(data).substitute(values)


def _variable(name: str, value: Any, inherited: Mapping[str, str]) -> str:
    """A table is merged into the user's own, which may hold the agent's permissions."""
    if not (isinstance(value, dict) and inherited.get(name)):
        return _text(value)
    try:
        return _text(_merged(json.loads(inherited[name]), value))
    except ValueError as error:
        raise DFlashError(f"${name} is not plain JSON: {error}. Mend it, or unset it.") from None


def _merged(under: Any, over: Any) -> Any:
    if not (isinstance(under, dict) and isinstance(over, dict)):
        return over
    return under | {name: _merged(under.get(name), value) for name, value in over.items()}


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def _without_proxy(host: str, users: Mapping[str, str]) -> dict[str, str]:
    """Keeps requests to the server away from a proxy, which a settings file may name too."""
    names = ["no_proxy", "NO_PROXY"]
    exempt = [each.strip() for name in names for each in users.get(name, "").split(",")]
    if "*" in exempt:
        return dict.fromkeys(names, "*")
    return dict.fromkeys(names, ",".join(dict.fromkeys(filter(None, [*exempt, host]))))
