"""The grammar of a call's arguments in JSON. llguidance alone would fix their order."""

import json

from .lark import JSON_SPACE, MAX_UNORDERED, Lark, literal
from .schemas import Schema, properties, standalone

_SPACE = f"/({JSON_SPACE})?/"
# With any other keyword at its top, a schema is left to llguidance whole.
_PLAIN = {"type", "properties", "required", "additionalProperties"}
_ANNOTATIONS = {"title", "description", "$schema", "$defs", "definitions", "examples"}


def json_arguments(lark: Lark, parameters: Schema) -> str:
    """The parameters of a plain object come in any order, and no others."""
    listed, required = properties(parameters), parameters.get("required", [])
    if not (
        parameters.keys() <= _PLAIN | _ANNOTATIONS
        and parameters["type"] == "object"
        and parameters.get("additionalProperties", False) is False
        and 1 < len(listed) <= MAX_UNORDERED
        and isinstance(required, list)
        and all(isinstance(key, str) and listed.get(key, False) is not False for key in required)
    ):
        return lark.json(parameters)

    def member(key: str) -> str:
        name = lark.terminal(f'{literal(json.dumps(key, ensure_ascii=False))} ":" {_SPACE}')
        return lark.rule(f"{name} {lark.json(standalone({'allOf': [listed[key]]}, parameters))}")

    optional = [key for key in listed if key not in required and listed[key] is not False]
    opening, comma = (lark.terminal(f'"{mark}" {_SPACE}') for mark in "{,")
    members = lark.any_order(
        list(map(member, dict.fromkeys(required))), list(map(member, optional)), comma
    )
    return lark.rule(f'{opening} {members} /{JSON_SPACE}/? "}}"')
