"""When conversations go to the disk and come back. Threads of its own do the waiting.

Its public methods are for the engine's thread.
"""

import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from time import monotonic, time

from ...decoding.prefix import Prefix
from ..entry import Entry
from ..job import Job, Retention
from .contents import Contents, Loaded
from .folder import Name
from .points import StoredPoints

_log = logging.getLogger("dflash2_mlx")

_IDLE_SECONDS = 30
_EXPIRY_SECONDS = 600  # between two looks for files that are too old
# A point with more state than this for each token is sooner read again than worth the SSD's wear.
# For Qwen3.8 that leaves out those under some 400 tokens.
_MOST_STATE_PER_TOKEN = 500_000
# A disk gives about a hundred tokens in the time in which the model reads one.
_LEAST_GAIN = 0.01
# Evicted conversations stay in memory until they are written. Past this, more are let go.
_MOST_BACKLOG = 4 * 10**9


@dataclass(eq=False)
class _Write:
    entry: Entry  # with only the points that are being written
    nbytes: int
    is_cancelled: threading.Event = field(default_factory=threading.Event)
    is_over: threading.Event = field(default_factory=threading.Event)


@dataclass(frozen=True)
class Fetch:
    """A job's prefix on its way from the disk."""

    job: Job
    result: Future[tuple[int, Loaded] | None]  # its length and arrays; None for a miss

    def entry(self, prefix: Prefix) -> Entry | None:
        """An entry on this empty prefix that stands at the point, once the result is there."""
        try:
            if not (found := self.result.result()):
                return None
            length, loaded = found
            prefix.load(loaded.dump(), self.job.prompt.tokens[:length])
            return Entry(prefix, [prefix.save()])
        except Exception as error:  # another release of mlx-lm may lay a cache out differently
            _log.warning("A saved point does not fit this model's caches: %s", error)
            return None


class Archive:
    def __init__(self, points: StoredPoints) -> None:
        self._points = points
        self._due: dict[Entry, float] = {}  # idle entries that are unwritten, and when they are due
        self._writes: list[_Write] = []
        self._writer, self._reader = ThreadPoolExecutor(1), ThreadPoolExecutor(1)
        self._expired_at = time()  # by the wall clock, which goes on while a Mac sleeps

    @property
    def being_written(self) -> list[Entry]:
        """Entries that can still be forked from, even if they have been evicted."""
        self._writes = [write for write in self._writes if not write.is_over.is_set()]
        return [write.entry for write in self._writes]

    def write_when_idle(self, entry: Entry) -> None:
        self._due[entry] = monotonic() + _IDLE_SECONDS

    def cancel_writes(self, entry: Entry) -> None:
        """The entry's buffers are about to be written to, so they must be let go."""
        self._due.pop(entry, None)
        for write in [write for write in self._writes if write.entry.prefix is entry.prefix]:
            write.is_cancelled.set()
            self._writes.remove(write)

    def write_before_eviction(self, entry: Entry) -> None:
        """The entry, or one of its lasting points, is about to be dropped from memory."""
        if entry not in self._due:
            return
        if self.being_written and sum(write.nbytes for write in self._writes) > _MOST_BACKLOG:
            _log.warning("The disk is behind, so an evicted conversation is not saved.")
            del self._due[entry]
        else:
            self._write(entry)

    def write_what_is_due(self) -> None:
        if not self.being_written and self._due:
            entry, due = next(iter(self._due.items()))
            if monotonic() >= due:
                self._write(entry)

    def expire_what_is_due(self) -> None:
        if abs(time() - self._expired_at) >= _EXPIRY_SECONDS:
            self._expired_at = time()
            self._writer.submit(self._points.expire)

    def close(self) -> None:
        """Writes all that is unwritten, and waits for that."""
        if self._due:
            _log.info("Saving the prefix cache. Another Ctrl-C skips that.")
        for entry in list(self._due):
            self._write(entry)
        self._reader.shutdown()
        self._writer.shutdown()
        self._writes.clear()

    def longer_points(self, job: Job, cached: int) -> list[Name]:
        """The stored points for the job that are worth reading, when memory has `cached` tokens."""
        return self._points.matching(job.prompt.key, int(cached * (1 + _LEAST_GAIN)) + 1)

    def fetch(self, job: Job, points: list[Name], when_done: Callable[[], None]) -> Fetch:
        """Starts to read the first of `points` that is whole."""

        def first_whole() -> tuple[int, Loaded] | None:
            job.retention.add_files(points, self._remove)
            for point in points:
                if contents := self._points.read(job.prompt.key, point, lambda: not job.cancelled):
                    return point.length, Loaded.of(contents)
            return None

        result = self._reader.submit(first_whole)
        result.add_done_callback(lambda _: when_done())
        return Fetch(job, result)

    def _remove(self, names: set[Name]) -> None:
        """Removes files, after any write that is under way, and waits. Any thread may call it."""
        self._writer.submit(self._points.remove, names).result()

    def _write(self, entry: Entry) -> None:
        del self._due[entry]
        if not entry.retention.may_be_written:
            return
        prefix, lasting = entry.prefix, entry.lasting_points
        points = [each for each in lasting if each.nbytes <= _MOST_STATE_PER_TOKEN * each.length]
        try:
            # The longest first, so that in a full folder the system turn outlasts it.
            parts = [(prefix.key[: p.length], Contents.of(prefix.dump(p))) for p in points[::-1]]
        except Exception as error:  # a kind of cache that we do not know can hold anything
            _log.warning("This model's caches cannot be saved on disk: %s", error)
            return
        write = _Write(Entry(prefix, points, retention=entry.retention), prefix.nbytes)
        self._writes.append(write)
        self._writer.submit(
            self._write_files, entry.retention, write.is_cancelled, write.is_over, parts
        )

    def _write_files(
        self,
        retention: Retention,
        is_cancelled: threading.Event,
        is_over: threading.Event,
        parts: list[tuple[list[int], Contents]],
    ) -> None:
        def is_wanted() -> bool:
            return retention.may_be_written and not is_cancelled.is_set()

        try:
            while parts and is_wanted():
                key, contents = parts.pop(0)
                retention.add_files(self._points.files_of(key, contents), self._remove)
                self._points.write(key, contents, is_wanted)
        except Exception as error:  # a full disk, as a rule; safetensors has its own errors
            _log.warning("A saved point was not written to disk: %s", error)
        finally:
            is_over.set()
