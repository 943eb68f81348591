"""An agent's row in `agents.toml`, filled in for one server."""

import json
import tomllib
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from string import Template
from typing import Any, NamedTuple

from ...chat.effort import EFFORTS
from ...errors import DFlashError

# A name that no agent knows. For one of OpenAI's, Codex would speak another protocol.
_MODEL = "dflash2"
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


class Setup(NamedTuple):
    """How to start an agent."""

    command: list[str]
    environment: dict[str, str]  # on top of the user's
    unset: list[str]
    files: dict[Path, str]


@cache
def rows() -> dict[str, dict[str, Any]]:
    return tomllib.loads(Path(__file__).with_name("agents.toml").read_text(encoding="utf-8"))


def setup_for(agent: str, server: Server, folder: Path, inherited: Mapping[str, str]) -> Setup:
    """`folder` is where its files will be, and `inherited` is the user's environment."""
    row = rows()[agent]
    values = _values(row, server) | {"folder": str(folder)}
    environment = {
        name: _variable(name, value, inherited)
        for name, value in _filled(row.get("environment", {}), values).items()
    }
    files = _filled(row.get("files", {}), values | {"environment": environment})
    command = [agent]
    for group in row.get("arguments", []):
        with suppress(KeyError):
            command += [Template(each).substitute(values) for each in group]
    return Setup(
        command,
        environment | _without_proxy(server.host, inherited),
        row.get("unset", []),
        {folder / name: _text(content) for name, content in files.items()},
    )


def _values(row: dict[str, Any], server: Server) -> dict[str, Any]:
    inputs = ["text", "image"] if server.reads_images else ["text"]
    values = {
        "url": server.url,
        "key": server.key or "none",  # without one, some agents would send the user's real key
        "model": _MODEL,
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


def _without_proxy(host: str, inherited: Mapping[str, str]) -> dict[str, str]:
    """Keeps the agent's requests to the server away from the user's proxy, if there is one."""
    if not any(name.lower() in ("http_proxy", "https_proxy", "all_proxy") for name in inherited):
        return {}
    exempt = inherited.get("no_proxy") or inherited.get("NO_PROXY")
    if exempt == "*":
        return {}
    return dict.fromkeys(["no_proxy", "NO_PROXY"], f"{exempt},{host}" if exempt else host)
