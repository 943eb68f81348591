"""Earlier text that the latest tokens repeat, found in constant time."""

from dataclasses import dataclass

# The longest that has occurred before is used, at its latest occurrence.
_KEY_LENGTHS = (12, 4, 2)
_LONGEST_MATCH = 64


@dataclass(frozen=True)
class Copy:
    matched: int  # how many of the latest tokens stood before it too
    tokens: list[int]


class ContextIndex:
    def __init__(self) -> None:
        self._ends: dict[int, int] = {}  # the hash of a run of tokens, to the position after it
        self._indexed = 0

    def continuation(self, tokens: list[int], count: int) -> Copy:
        """`tokens` extends those of the last call. With no match, the copy is empty."""
        for end in range(self._indexed, len(tokens)):
            for length in _KEY_LENGTHS:
                if end >= length:
                    self._ends[hash(tuple(tokens[end - length : end]))] = end
        self._indexed = len(tokens)

        for length in _KEY_LENGTHS:
            if end := self._ends.get(hash(tuple(tokens[-length:])), 0):
                # A match that runs into the present is a cycle, and goes round again.
                following = tokens[end : end + count]
                repeated = following * -(-count // max(len(following), 1))
                return Copy(_matched(tokens, end), repeated[:count])
        return Copy(0, [])


def _matched(tokens: list[int], end: int) -> int:
    limit = min(end, _LONGEST_MATCH)
    return next((n for n in range(limit) if tokens[end - 1 - n] != tokens[-1 - n]), limit)
