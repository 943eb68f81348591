"""What a tool's JSON schema says of its parameters, as clients really write it, even malformed."""

import json
import math
from contextlib import suppress
from typing import Any
from urllib.parse import unquote

from ...errors import DFlashError

_TYPE_NAMES = {
    **dict.fromkeys(["str", "text"], "string"),
    **dict.fromkeys(["int", "int32", "int64", "long"], "integer"),
    **dict.fromkeys(["float", "double"], "number"),
    **dict.fromkeys(["list", "tuple"], "array"),
    **dict.fromkeys(["dict", "map"], "object"),
    **dict.fromkeys(["none", "nonetype"], "null"),
    "bool": "boolean",
}
# Those that llguidance checks. The standard makes any other a mere annotation.
_FORMATS = (
    *("date-time", "time", "date", "duration"),
    *("email", "hostname", "ipv4", "ipv6", "uri", "uuid"),
)
_LOWER_BOUNDS, _UPPER_BOUNDS = ("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")
# llguidance takes bounds of a size between these two.
_LEAST_BOUND, _GREATEST_BOUND = 1e-45, 2**63 - 1024
_NO_BOUND, _NO_LENGTH = 1e308, 2**31  # generators write such limits where there is none
_DATA = ("const", "enum", "default", "examples", "required")
_SCHEMAS_BY_NAME = ("properties", "patternProperties", "dependentSchemas", "$defs", "definitions")

Schema = dict[str, Any]
Case = list[Schema]  # one way to satisfy a schema: all of these hold, their combinators aside

_KIND_OF = {
    type(None): "null",
    bool: "boolean",
    int: "number",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}
KINDS = frozenset(_KIND_OF.values())
MAX_STEPS, MAX_DEPTH = 2000, 32


def standard_schema(schema: Any) -> Any:
    if isinstance(schema, list):
        return list(map(standard_schema, schema))
    if not isinstance(schema, dict):
        return schema
    standard = {}
    for key, value in schema.items():
        if key in _DATA:
            standard[key] = value
        elif key in _SCHEMAS_BY_NAME and isinstance(value, dict):
            standard[key] = {name: standard_schema(each) for name, each in value.items()}
        elif key == "type":
            standard[key] = _type_names(value)
        elif _asks_for_nothing(key, value):
            continue
        elif key in _LOWER_BOUNDS + _UPPER_BOUNDS and isinstance(value, int | float):
            standard[key] = _enforceable(value, is_lower=key in _LOWER_BOUNDS)
        else:
            standard[key] = standard_schema(value)
    return standard


def _asks_for_nothing(key: str, value: Any) -> bool:
    if not isinstance(value, int | float):
        return key == "format" and value not in _FORMATS
    if key in _LOWER_BOUNDS:
        return value <= -_NO_BOUND
    if key in _UPPER_BOUNDS:
        return value >= _NO_BOUND
    return key == "maxLength" and value >= _NO_LENGTH


def _enforceable(bound: float, is_lower: bool) -> float:
    """The nearest bound that llguidance takes. It is never a looser one."""
    if 0 < abs(bound) < _LEAST_BOUND:
        return math.copysign(_LEAST_BOUND, bound) if (bound > 0) == is_lower else 0
    return max(bound, -_GREATEST_BOUND) if is_lower else min(bound, _GREATEST_BOUND)


def _type_names(given: Any) -> Any:
    if isinstance(given, list):
        return list(map(_type_names, given))
    return _TYPE_NAMES.get(given.lower(), given.lower()) if isinstance(given, str) else given


def tool_schemas(tools: list[dict[str, Any]] | None) -> dict[str, Schema]:
    """Each function's parameters, by its name."""
    functions = [tool.get("function", tool) for tool in tools or []]
    nothing = {"properties": {}, "additionalProperties": False}
    return {
        each["name"]: {"type": "object", **standard_schema(each.get("parameters") or nothing)}
        for each in functions
    }


def strict_names(tools: list[dict[str, Any]] | None) -> set[str]:
    functions = [tool.get("function", tool) for tool in tools or []]
    return {each["name"] for each in functions if each.get("strict") is True}


def declared_parameters(parameters: Schema) -> dict[str, bool]:
    """Each parameter that the schema names, and whether it is always required."""
    with suppress(DFlashError):
        found = cases(parameters, parameters)
        required = [[k for part in case for k in _members(part, "required")] for case in found]
        keys = (key for case in found for part in case for key in properties(part))
        return {key: all(key in each for each in required) for key in keys}
    return {}


def kind_of(value: Any) -> str:
    return _KIND_OF[type(value)]


def parameter_kinds(parameters: Schema, key: str) -> frozenset[str]:
    """The JSON types that a parameter may have; all of them if the schema does not tell."""
    with suppress(DFlashError):
        parts = [part for case in cases(parameters, parameters) for part in case]
        found = [properties(part)[key] for part in parts if key in properties(part)]
        schema = {"anyOf": found} if found else parameters.get("additionalProperties")
        return frozenset().union(*map(case_kinds, cases(schema, parameters))) or KINDS
    return KINDS


def properties(schema: Schema) -> dict[str, Any]:
    return found if isinstance(found := schema.get("properties"), dict) else {}


def case_kinds(case: Case) -> frozenset[str]:
    kinds = KINDS
    for part in case:
        if "type" in part:
            names = part["type"] if isinstance(part["type"], list) else [part["type"]]
            kinds &= {"number" if name == "integer" else str(name) for name in names}
        if (values := listed_values(part)) is not None:
            kinds &= set(map(kind_of, values))
    return kinds


def listed_values(schema: Schema) -> list[Any] | None:
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    return values if isinstance(values, list) else None


def cases(schema: Any, root: Schema) -> list[Case]:
    """Multiplies out `$ref`, `allOf`, `anyOf` and `oneOf`."""
    steps = 0

    def expand(schema: Any, depth: int) -> list[Case]:
        nonlocal steps
        if not isinstance(schema, dict):
            return [] if schema is False else [[]]
        choices = [[member] for member in _members(schema, "allOf")]
        choices += [members for key in ("anyOf", "oneOf") if (members := _members(schema, key))]
        if "$ref" in schema:
            choices.append([_referred(schema["$ref"], root)])
        found = [[schema]]
        for members in choices:
            if depth > MAX_DEPTH:
                raise DFlashError("A tool's schema refers to itself without end. Simplify it.")
            options = [case for member in members for case in expand(member, depth + 1)]
            if (steps := steps + len(members) + len(found) * len(options)) > MAX_STEPS:
                raise DFlashError("A tool's schema has too many alternatives. Simplify it.")
            found = [case + option for case in found for option in options]
        return found

    return expand(schema, 0)


def standalone(schema: Schema, root: Schema) -> Schema:
    """A part of `root`, with what it refers to."""
    if '"$ref"' not in json.dumps(schema):
        return schema
    whole = {**schema, "$defs": {"root": {key: root[key] for key in root if key != "$id"}}}
    return json.loads(json.dumps(whole).replace('"$ref": "#', '"$ref": "#/$defs/root'))


def _members(schema: Schema, key: str) -> list[Any]:
    return members if isinstance(members := schema.get(key), list) else []


def _referred(reference: Any, root: Schema) -> Any:
    start, *steps = unquote(str(reference)).split("/")
    with suppress(LookupError, TypeError, ValueError):
        found: Any = {"#": root}[start]
        for step in steps:
            key = step.replace("~1", "/").replace("~0", "~")
            found = found[int(key) if isinstance(found, list) else key]
        return found
    raise DFlashError(
        f"A tool's schema refers to {reference!r:.80}, which it does not hold. "
        "Refer to its own parts, as in #/$defs/name."
    )
