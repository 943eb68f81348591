"""Earlier text that the latest tokens repeat, found in constant time."""

from dataclasses import dataclass
from typing import NamedTuple

# The longest that has occurred before is used, at its latest occurrence.
_KEY_LENGTHS = (12, 4, 2)
_LONGEST_MATCH = 64

Path = tuple[int, ...]  # drafts that follow the anchor


class Copy(NamedTuple):
    token: int
    source: int  # where it stood
    matched: int  # how many of the latest tokens stood before it too


@dataclass(frozen=True)
class Copies:
    """What the first `length` tokens suggest after any path."""

    tokens: list[int]
    length: int
    ends: dict[int, int]

    def find(self, path: Path) -> Copy | None:
        latest = (*self.tokens[max(self.length - _LONGEST_MATCH, 0) : self.length], *path)
        for length in _KEY_LENGTHS:
            if end := self.ends.get(hash(latest[-length:])):
                before = self.tokens[max(end - _LONGEST_MATCH, 0) : end]
                return Copy(self.tokens[end], end, _common_ending(before, latest))
        return None

    def follow(self, copy: Copy, path: Path) -> Copy:
        """`path` ends with `copy`. One that runs into the present is a cycle, and goes round."""
        source = copy.source + 1
        token = self.tokens[source] if source < self.length else path[source - self.length]
        return Copy(token, source, copy.matched + 1)


class ContextIndex:
    def __init__(self) -> None:
        self._ends: dict[int, int] = {}  # the hash of a run of tokens, to the position after it
        self._indexed = 0

    def copies(self, tokens: list[int]) -> Copies:
        """`tokens` extends those of the last call. Nothing is copied, so it may only grow."""
        for end in range(self._indexed, len(tokens)):
            for length in _KEY_LENGTHS:
                if end >= length:
                    self._ends[hash(tuple(tokens[end - length : end]))] = end
        self._indexed = len(tokens)
        return Copies(tokens, len(tokens), self._ends)


def _common_ending(first: list[int], second: Path) -> int:
    limit = min(len(first), len(second))
    return next((n for n in range(limit) if first[-1 - n] != second[-1 - n]), limit)
