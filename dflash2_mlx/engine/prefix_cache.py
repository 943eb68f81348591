"""What earlier requests computed, found again by a prompt's tokens."""

from collections.abc import Callable
from time import monotonic
from typing import NamedTuple

from ..decoding.prefix import Prefix
from ..overlap import common_length
from .disk.archive import Archive
from .entry import Entry

# Besides the bytes: a lookup compares the prompt with each, and Metal limits its buffers.
_MOST_ENTRIES = 64
# A point costs a copy of the recurrent state, so a fork is marked only if it saves this many rows.
_WORTH_A_POINT = 64
# An agent's side requests are small, but each has its states. So for this many requests after its
# last use, a conversation outlasts those that are this many times shorter.
_RECENT, _FAR_SHORTER = 32, 8


class _Idle(NamedTuple):
    own_bytes: int  # those that are in none of its points
    since: int  # in requests


class Found(NamedTuple):
    entry: Entry | None
    length: int  # of the entry's longest point that the prompt extends
    fork: int | None  # a later length at which the prompt leaves some entry, worth saving


class PrefixCache:
    def __init__(
        self,
        new_prefix: Callable[[], Prefix],
        most_entries: int | None = None,
        archive: Archive | None = None,
    ) -> None:
        self.new_prefix, self._archive = new_prefix, archive
        self._most_entries = _MOST_ENTRIES if most_entries is None else most_entries
        self._idle: dict[Entry, _Idle] = {}  # least recently used first
        self._requests = 0
        self._over_since: float | None = None

    @property
    def awaits_disk(self) -> bool:
        """Whether the last `shrink` left it over its budget, until some writes end."""
        return self._over_since is not None

    def find(self, prompt: list[int], in_use: list[Entry]) -> Found:
        """`prompt` is a prompt's `key`."""
        best, length, furthest = None, 0, 0
        for entry in [*in_use, *self._being_written, *self._idle]:
            if entry.retention.is_deleted:
                continue
            # The prompt's last token is always read, for its logits.
            shared = min(common_length(entry.prefix.key, prompt), len(prompt) - 1)
            reach = max((p.length for p in entry.usable_points if p.length <= shared), default=0)
            furthest = max(furthest, shared)
            if reach > length or (0 < reach == length and self._gives_way(entry, reach)):
                best, length = entry, reach
        return Found(best, length, furthest if furthest - length >= _WORTH_A_POINT else None)

    def take(self, found: Found) -> Entry:
        """An entry for one request alone, which stands at `found.length`."""
        if (source := found.entry) is None:
            return Entry(self.new_prefix())
        points = [point for point in source.points if point.length <= found.length]
        if not self._gives_way(source, found.length):
            return Entry(source.prefix.fork(points[-1]), points, borrowed=found.length)
        del self._idle[source]
        if self._archive:
            self._archive.cancel_writes(source)
        source.prefix.restore(points[-1])
        return Entry(source.prefix, points)

    def give_back(self, entry: Entry) -> None:
        if entry.drop_exact_reply() and len(entry.prefix.tokens) > entry.borrowed:
            entry.add([end := entry.prefix.save()])
            self._requests += 1
            self._idle[entry] = _Idle(entry.prefix.nbytes - end.nbytes, self._requests)
            if self._archive:
                self._archive.write_when_idle(entry)

    def drop_deleted(self) -> None:
        """Drops the conversations that their clients have deleted."""
        for entry in [entry for entry in self._idle if entry.retention.is_deleted]:
            self._evict(entry)

    def shrink(self, budget: int) -> int:
        """Drops spare points and then idle entries until they fit. Gives the bytes that it holds,
        with what it has dropped but not yet written."""
        while self._idle and (self._bytes({}) > budget or len(self._idle) > self._most_entries):
            spare = next((entry for entry in self._idle if entry.has_spare_point), None)
            entry = self._next_to_go(budget)
            if spare and len(self._idle) <= self._most_entries:
                self._drop_point(spare)
            elif len(self._idle) == 1 and len(entry.points) > 1:
                self._drop_point(entry)
            else:
                self._evict(entry)
        if self._archive and self._bytes(self._being_written) > budget:
            self._wait_for(self._archive)
        else:
            self._over_since = None
        return self._bytes(self._being_written)

    def _wait_for(self, archive: Archive) -> None:
        """Notes that writes hold too much memory, and takes it from them if they are slow."""
        self._over_since = self._over_since or monotonic()
        if not archive.is_worth_waiting_for(monotonic() - self._over_since):
            kept, writes = self._bytes({}), archive.being_written.items()
            archive.give_up([each for each, size in writes if self._bytes({each: size}) > kept])
            self._over_since = None

    @property
    def _being_written(self) -> dict[Entry, int]:
        return self._archive.being_written if self._archive else {}

    def _evict(self, entry: Entry) -> None:
        if self._archive:
            self._archive.write_before_eviction(entry)
        del self._idle[entry]

    def _drop_point(self, entry: Entry) -> None:
        if self._archive and entry.least_point in entry.lasting_points:
            self._archive.write_before_eviction(entry)
        entry.drop_point()

    def _next_to_go(self, budget: int) -> Entry:
        for entry, idle in self._idle.items():
            if idle.own_bytes + entry.points[-1].nbytes > budget:
                return entry  # it cannot stay anyway, and must not push the others out first
        oldest, idle = next(iter(self._idle.items()))
        if self._requests - idle.since > _RECENT:
            return oldest
        short = len(oldest.prefix.tokens) / _FAR_SHORTER
        return next((entry for entry in self._idle if len(entry.prefix.tokens) < short), oldest)

    def _bytes(self, leaving: dict[Entry, int]) -> int:
        """Of the idle entries, and of others whose prefixes have these sizes."""
        prefixes = {entry.prefix: size for entry, size in leaving.items()}
        prefixes |= {entry.prefix: idle.own_bytes for entry, idle in self._idle.items()}
        points = {point for entry in [*self._idle, *leaving] for point in entry.points}
        return sum(prefixes.values()) + sum(point.nbytes for point in points)  # forks share those

    def _gives_way(self, entry: Entry, length: int) -> bool:
        """Whether a prompt may go on from `length` in the entry's own buffers, and not a copy."""
        return entry in self._idle and entry.loses_only_its_reply_at(length)
