"""Writes llguidance's Lark. What a user wrote enters it only escaped, and so stays data."""

import json

from ...checks import check_utf8
from ...errors import DFlashError
from ..spelling import Spelling
from .schemas import Schema, properties, standalone, standard_schema

ANY_TEXT = "/(?s:.*)/"  # but no marker's token, and no end token
JSON_SPACE = r"[ \t]{1,4}|\n{1,2}[ \t]{0,64}"
MAX_CHARACTERS = 8_000_000
MAX_UNORDERED = 64  # llguidance gives a rule this many bits of state

# Replaces a schema's own options, which could lift the bound or have keywords ignored.
_JSON_OPTIONS = {
    "whitespace_pattern": JSON_SPACE,
    "json_allow_general_unicode_escapes": True,
}

_SPACE = f"/({JSON_SPACE})?/"
# With any other keyword at its top, a schema is left to llguidance whole.
_PLAIN = {"type", "properties", "required", "additionalProperties"}
_ANNOTATIONS = {"title", "description", "$schema", "$defs", "definitions", "examples"}


class Lark:
    def __init__(self, spelling: Spelling) -> None:
        self._spelling = spelling
        self._names: dict[str, str] = {}  # by the rest of their line
        self._size = 0

    def rule(self, definition: str) -> str:
        """Adds a rule, and gives its name."""
        return self._define("rule", definition)

    def terminal(self, definition: str) -> str:
        return self._define("TERMINAL", definition)

    def shortest(self, definition: str) -> str:
        """A lexeme that ends as soon as it can."""
        return self._define("rule", definition, "[lazy]")

    def any_order(self, required: list[str], optional: list[str], between: str = "") -> str:
        """A rule for items in any order, each at most once, with `between` between them."""
        items, name = required + optional, f"unordered_{len(self._names)}"
        done = f" %if is_ones([0:{len(required)}])" if required else ""
        options = [f'""{done}']
        for bit, item in enumerate(items):
            rest, is_new = f"{item} {name}::set_bit({bit})", f"bit_clear({bit})"
            options.append(f"{rest} %if is_zeros([0:{len(items)}])")
            options.append(f"{between} {rest} %if and({is_new}, not(is_zeros([0:{len(items)}])))")
        self._names[self._counted(f"::_ : {' | '.join(options)}")] = name
        return f"{name}::0x0"

    def json(self, schema: Schema) -> str:
        return self.rule(json_rule(schema))

    def marker(self, text: str) -> str:
        """A marker as the grammar must spell it.

        To llguidance an added token <…> is not text, whether it is marked special or not.
        """
        added = self._spelling.added
        parts = self._spelling.split(text)
        return " ".join(f"<[{added[part]}]>" if part in added else literal(part) for part in parts)

    def source(self, start: str) -> str:
        lines = [name + rest for rest, name in self._names.items()]
        source = "\n".join([f"start: {start}", *lines])
        check_utf8("The schema", source)
        return source

    def _define(self, kind: str, definition: str, options: str = "") -> str:
        line = self._counted(f"{options}: {definition}")
        return self._names.setdefault(line, f"{kind}_{len(self._names)}")

    def _counted(self, line: str) -> str:
        self._size += len(line)
        if self._size > MAX_CHARACTERS:
            raise DFlashError("The schemas make too large a grammar. Send fewer or simpler ones.")
        return line


def json_rule(schema: Schema) -> str:
    return "%json " + json.dumps({**standard_schema(schema), "x-guidance": _JSON_OPTIONS})


def literal(text: str) -> str:
    return json.dumps(text)


def either(options: list[str]) -> str:
    return f"({' | '.join(options)})"


def json_arguments(lark: Lark, parameters: Schema) -> str:
    """The grammar of a call's arguments in JSON. The parameters of a plain object come in any
    order, which llguidance alone would fix, and no others come."""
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
