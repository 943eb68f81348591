"""A schema as clients and their generators really write it, in the standard's own terms."""

import math
from typing import Any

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
