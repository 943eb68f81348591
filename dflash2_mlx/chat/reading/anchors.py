"""Takes the anchors out of a schema's `pattern`, as the regexes in llguidance's Lark have none."""

import re
from collections.abc import Iterator
from itertools import islice

_MOST_BRANCHES = 256
_TOKEN = re.compile(r"(?s)\\.|\[\^?\]?(?:\\.|[^]\\])*\]|\((?:\?:)?|.")
_OPENINGS = ("(", "(?:")
_QUANTIFIERS = (["?"], ["*"], ["+"], ["{"])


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
