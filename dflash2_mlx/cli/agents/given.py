"""What the user brings to an agent, checked before a model is loaded for it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from .arguments import refuse_other_providers, taken_out
from .claude_settings import given_settings, stored_variables


class Given(NamedTuple):
    arguments: list[str]  # they follow ours
    settings: dict[str, Any]  # of Claude Code's --settings
    variables: dict[str, str]  # that the agent's own settings would add to its environment


NOTHING = Given([], {}, {})


def given_to(
    agent: str, row: dict[str, Any], arguments: list[str], inherited: Mapping[str, str]
) -> Given:
    refuse_other_providers(agent, row, arguments)
    if agent == "claude":
        values, arguments = taken_out(["--settings"], arguments)
        settings = given_settings(values[-1]) if values else {}  # Claude Code too reads the last
        return Given(arguments, settings, stored_variables(inherited) | settings.get("env", {}))
    if agent == "codex":
        # In some versions, a -c after a subcommand drops every -c before it.
        values, arguments = taken_out(row["config_options"], arguments)
        if not _has_codex_plugins(inherited):
            values.insert(0, "features.plugins=false")
        arguments = [part for value in values for part in ("-c", value)] + arguments
    return Given(arguments, {}, {})


def _has_codex_plugins(inherited: Mapping[str, str]) -> bool:
    """With plugins on, Codex fetches their catalogue. But a user's plugin may guard commands."""
    home = Path(inherited.get("CODEX_HOME") or Path.home() / ".codex")
    return any(home.glob("plugins/cache/*/*"))
