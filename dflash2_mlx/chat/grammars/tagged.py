"""The grammar of a call in tags. llguidance knows JSON only, so bare strings are defined here."""

import re
from collections.abc import Iterator
from itertools import islice
from typing import Any

from llguidance import LLMatcher, regex_to_lark

from ...errors import DFlashError
from ...sampling.grammar import brief
from ..tags import NAME, Tags
from .lark import ANY_TEXT, MAX_UNORDERED, Lark, either, json_rule, literal
from .schemas import Case, Schema, case_kinds, cases, listed_values, properties, standalone

# They tie parameters to each other, which a row of tags cannot follow.
_TYING = {"anyOf", "oneOf", "enum", "const", "patternProperties", "minProperties", "maxProperties"}
_SHAPING = {"properties", "required", "additionalProperties"}

_MOST_BRANCHES = 256
_TOKEN = re.compile(r"(?s)\\.|\[\^?\]?(?:\\.|[^]\\])*\]|\((?:\?:)?|.")
_OPENINGS = ("(", "(?:")
_QUANTIFIERS = (["?"], ["*"], ["+"], ["{"])


def tagged_call(lark: Lark, tags: Tags, name: str, parameters: Schema) -> str:
    """The grammar for one call in tags, after the tag that opens its block.

    The parameters that its schema lists come in any order.
    """
    shape = _shape(name, parameters)
    required, others = shape.get("required", []), shape.get("additionalProperties")
    listed = properties(shape)
    listed = listed | {key: others for key in required if key not in listed}
    values = {}
    for key, schema in listed.items():
        if value := _value(lark, tags, schema, parameters):
            tag = literal(tags.parameter + _checked(key) + tags.name_end + tags.padding)
            values[key] = lark.rule(f"{tag} {value}")
    if 1 < len(values) <= MAX_UNORDERED:
        needed = [rule for key, rule in values.items() if key in required]
        rows = [lark.any_order(needed, [rule for rule in values.values() if rule not in needed])]
    else:
        rows = [rule if key in required else f"{rule}?" for key, rule in values.items()]
    takes_others = others is not None or "properties" not in shape
    if takes_others and (value := _value(lark, tags, others, parameters)):
        key = "/[A-Za-z0-9_.-]{1,64}/" + "".join(f" & ~{literal(key)}" for key in listed)
        tag = f"{literal(tags.parameter)} ({key}) {literal(tags.name_end + tags.padding)}"
        rows.append(f"({lark.terminal(tag)} {value})*")
    function = literal(f"\n{tags.function}{_checked(name)}{tags.name_end}\n")
    closing = lark.marker(f"{tags.function_end}\n{tags.block_end}")
    return lark.rule(" ".join([function, *rows, closing]))


def _shape(name: str, parameters: Schema) -> Schema:
    """The one part of the schema that lists the parameters."""
    if fault := LLMatcher.validate_grammar(f"start: {json_rule(parameters)}"):
        raise DFlashError(f"The schema of {name} cannot be enforced: {brief(fault)}. Simplify it.")
    parts = [part for case in cases(parameters, parameters) for part in case]
    shapes = [part for part in parts if _SHAPING & part.keys()]
    tying = sorted(key for part in parts for key in _TYING & part.keys())
    if tying or len(shapes) > 1 or parameters["type"] != "object":
        raise DFlashError(
            f"This model's calls cannot be held to {[*tying, 'what is'][0]} at the top of the "
            f"schema of {name}. Make it one object with properties."
        )
    return shapes[0] if shapes else {}


def _checked(name: str) -> str:
    if not re.fullmatch(NAME, name):
        raise DFlashError(f"This model cannot write the name {name!r:.80} in a call. Rename it.")
    return name


def _value(lark: Lark, tags: Tags, schema: Any, root: Schema) -> str | None:
    """The grammar for a value and its closing tag; None if the schema allows no value."""
    found = cases(schema, root)
    others = sorted({kind for case in found for kind in case_kinds(case)} - {"string"})
    closing = f"{tags.padding}{tags.parameter_end}\n"
    options = [_string(lark, tags, case, others) for case in found if "string" in case_kinds(case)]
    if others:
        typed = {"allOf": [True if schema is None else schema, {"type": others}]}
        options.append(f"{lark.json(standalone(typed, root))} {literal(closing)}")
    return either(options) if options else None


def _string(lark: Lark, tags: Tags, case: Case, other_kinds: list[str]) -> str:
    """The grammar for a string value.

    One lexeme with its closing tag: llguidance's lexer would not find the end of a shorter.
    """
    closing = re.escape(tags.parameter_end) + r"\n"
    rules = [rule for part in case for rule in _string_rules(part)]
    text = f"({' & '.join(rules)}) {literal(tags.padding)}" if rules else ANY_TEXT
    if any("maxLength" in part for part in case):
        # A count of characters beside the exclusions below exhausts the lexer in a long value.
        return lark.shortest(f"{text} {_regex(closing)}")
    # What the reader would take for the value's end, a quoted call, or another type.
    refused = [f".*{closing}.+", f".*({tags.closing_sequence}|{tags.call_start}).*"]
    refused += [rf"\{b}.*" for kind, b in (("array", "["), ("object", "{")) if kind in other_kinds]
    return lark.terminal(f"({text} {_regex(closing)}) & ~{_regex('(?s)' + '|'.join(refused))}")


def _string_rules(schema: Schema) -> list[str]:
    """What a schema demands of a string.

    `format` stays an annotation, as JSON Schema has it by default.
    """
    rules = []
    if (values := listed_values(schema)) is not None:
        rules.append(either([literal(value) for value in values if isinstance(value, str)]))
    if "minLength" in schema or "maxLength" in schema:
        most = int(schema["maxLength"]) if "maxLength" in schema else ""
        rules.append(f"/(?s:.{{{int(schema.get('minLength', 0))},{most}}})/")
    if pattern := schema.get("pattern"):
        rules.append(either([_search(*branch) for branch in anchored_branches(pattern)]))
    return rules


def _search(from_start: bool, pattern: str, to_end: bool) -> str:
    before, after = ("" if is_anchored else ANY_TEXT for is_anchored in (from_start, to_end))
    return f"{before} {_regex(pattern) if pattern else literal('')} {after}"


def _regex(pattern: str) -> str:
    return f"/{regex_to_lark(pattern, 'dw')}/"


# The regexes in llguidance's Lark have no anchors.
def anchored_branches(pattern: str) -> list[tuple[bool, str, bool]]:
    """The pattern's alternatives: whether each starts with ^, the rest, and whether it ends in $.

    An anchor in any other place stays, and llguidance refuses it.
    """
    branches = list(islice(_branches(_TOKEN.findall(pattern)), _MOST_BRANCHES + 1))
    if len(branches) > _MOST_BRANCHES:
        branches = _alternatives(_TOKEN.findall(pattern))
    found = []
    for tokens in branches:
        from_start, to_end = tokens[:1] == ["^"], tokens[-1:] == ["$"]
        found.append((from_start, "".join(tokens[from_start : len(tokens) - to_end]), to_end))
    return found


def _branches(tokens: list[str]) -> Iterator[list[str]]:
    """The alternatives, with each group that holds an anchor multiplied out."""
    waiting = _alternatives(tokens)
    while waiting:
        branch = waiting.pop(0)
        for start, end in _groups(branch):
            inner = branch[start + 1 : end]
            if {"^", "$"} & set(inner) and branch[end + 1 : end + 2] not in _QUANTIFIERS:
                options = _alternatives(inner)
                waiting[:0] = [branch[:start] + each + branch[end + 1 :] for each in options]
                break
        else:
            yield branch


def _alternatives(tokens: list[str]) -> list[list[str]]:
    alternatives: list[list[str]] = [[]]
    depth = 0
    for token in tokens:
        depth += (token in _OPENINGS) - (token == ")")
        if token == "|" and not depth:
            alternatives.append([])
        else:
            alternatives[-1].append(token)
    return alternatives


def _groups(tokens: list[str]) -> Iterator[tuple[int, int]]:
    """The places of the brackets of each outermost group."""
    starts = []
    for place, token in enumerate(tokens):
        if token in _OPENINGS:
            starts.append(place)
        elif token == ")" and starts:
            start = starts.pop()
            if not starts:
                yield start, place
