"""What earlier requests computed, found again by a prompt's tokens."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from ..decoding.prefix import Prefix, SavedPoint

# Besides the bytes: a lookup compares the prompt with each, and Metal limits its buffers.
_MOST_ENTRIES = 64
# In one entry: the first, which is usually the system turn's end, and the latest.
_MOST_POINTS = 6
# A point costs a copy of the recurrent state, so a fork is marked only if it saves this many rows.
_WORTH_A_POINT = 64


@dataclass(eq=False)
class Entry:
    """One conversation: its points share the attention KV of `prefix`."""

    prefix: Prefix
    points: list[SavedPoint] = field(default_factory=list)  # by length
    reply_start: int = 0  # a prompt that agrees up to here may overwrite the rest
    borrowed: int = 0  # rows of a fork, which are another's until it has read one more

    def add(self, points: Iterable[SavedPoint]) -> None:
        by_length = {point.length: point for point in [*points, *self.points] if point.length}
        self.points = [by_length[length] for length in sorted(by_length)]
        del self.points[1 : 1 - _MOST_POINTS]


class Found(NamedTuple):
    entry: Entry | None
    length: int  # of the entry's longest point that the prompt extends
    fork: int | None  # a later length at which the prompt leaves some entry, worth saving


class PrefixCache:
    def __init__(self, new_prefix: Callable[[], Prefix]) -> None:
        self._new_prefix = new_prefix
        self._idle: dict[Entry, int] = {}  # to its prefix's bytes; least recently used first

    def find(self, prompt: list[int], in_use: list[Entry]) -> Found:
        best, length, furthest = None, 0, 0
        for entry in [*in_use, *self._idle]:
            # The prompt's last token is always read, for its logits.
            shared = min(common_length(entry.prefix.tokens, prompt), len(prompt) - 1)
            reach = max((p.length for p in entry.points if p.length <= shared), default=0)
            furthest = max(furthest, shared)
            if reach > length or (0 < reach == length and self._gives_way(entry, reach)):
                best, length = entry, reach
        return Found(best, length, furthest if furthest - length >= _WORTH_A_POINT else None)

    def take(self, found: Found) -> Entry:
        """An entry for one request alone, which stands at `found.length`."""
        if (source := found.entry) is None:
            return Entry(self._new_prefix())
        points = [point for point in source.points if point.length <= found.length]
        if not self._gives_way(source, found.length):
            return Entry(source.prefix.fork(points[-1]), points, borrowed=found.length)
        del self._idle[source]
        source.prefix.restore(points[-1])
        return Entry(source.prefix, points)

    def give_back(self, entry: Entry) -> None:
        if len(entry.prefix.tokens) > entry.borrowed:
            entry.add([entry.prefix.save()])
            self._idle[entry] = entry.prefix.nbytes

    def shrink(self, budget: int) -> int:
        """Drops idle entries until they fit, and gives their bytes."""
        while self._idle and (self._bytes() > budget or len(self._idle) > _MOST_ENTRIES):
            # One that cannot stay anyway must not push the others out first.
            entry = max(self._idle, key=lambda entry: self._idle[entry] > budget)
            if len(self._idle) == 1 and len(entry.points) > 1:
                del entry.points[0]  # the last conversation gives up its points first
            else:
                del self._idle[entry]
        return self._bytes()

    def _bytes(self) -> int:
        points = {point for entry in self._idle for point in entry.points}  # forks share theirs
        return sum(self._idle.values()) + sum(point.nbytes for point in points)

    def _gives_way(self, entry: Entry, length: int) -> bool:
        """Whether going on from `length` in place loses a reply at most. Else the KV is copied."""
        return entry in self._idle and length >= min(entry.reply_start, len(entry.prefix.tokens))


def common_length(a: list[int], b: list[int]) -> int:
    """By halving, as slices compare at C's speed."""
    low, high = 0, min(len(a), len(b))
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if a[low:middle] == b[low:middle] else (low, middle - 1)
    return low
