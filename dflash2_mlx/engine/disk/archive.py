"""When conversations go to the disk and come back. Threads of its own do the waiting.

Its public methods are for the engine's thread, and none of them asks the disk anything. Those that
wait for the GPU raise its errors, which may be from any work that was running.
"""

import logging
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from time import monotonic, time

from ...decoding.prefix import Prefix, SavedPoint
from ...system.gpu_errors import as_gpu_error
from ..entry import Entry
from ..job import Job
from .contents import Contents, Loaded
from .folder import Name
from .points import Reader, StoredPoints

_log = logging.getLogger("dflash2_mlx")

_IDLE_SECONDS = 30
_LOOK_SECONDS = 1  # between two looks at whether another process has changed the folder
_EXPIRY_SECONDS = 600  # between two looks for files that are too old
# A point with more state than this for each token is sooner read again than worth the SSD's wear.
# For Qwen3.8 that leaves out those under some 400 tokens.
_MOST_STATE_PER_TOKEN = 500_000
# A disk gives about a hundred tokens in the time in which the model reads one.
_LEAST_GAIN = 0.01
# How long new prompts wait for memory that a write holds. An SSD takes several GB in that time.
_PATIENCE_SECONDS = 5

# For each length of a point, its parts. The writer reaches memory only through this, so emptying it
# frees that memory even while the disk stalls.
Unwritten = dict[int, list[Contents]]
# Takes an empty prefix to a point that has been read, given a prompt's tokens.
Loader = Callable[[Prefix, list[int]], None]


@dataclass(frozen=True, eq=False)
class _Write:
    entry: Entry  # with only the points that are being written
    prefix_bytes: int
    unwritten: Unwritten
    result: Future[None]


@dataclass(frozen=True)
class Fetch:
    """A job's prefix on its way from the disk."""

    job: Job
    result: Future[Loader | None]  # None for a miss
    followers: set[Job] = field(default_factory=set)  # jobs that have points to fetch after it

    def entry(self, prefix: Prefix) -> Entry | None:
        """An entry on this empty prefix that stands at the point, once the result is there."""
        try:
            if not (load := self.result.result()):
                return None
            load(prefix, self.job.prompt.tokens)
            return Entry(prefix, [prefix.save()])
        except Exception as error:  # another release of mlx-lm may lay a cache out differently
            if as_gpu_error(error):
                raise
            _log.warning("A saved point does not fit this model's caches: %s", error)
            return None


class Archive:
    def __init__(self, points: StoredPoints) -> None:
        self._points = points
        self._due: dict[Entry, float] = {}  # idle entries that are unwritten, and when they are due
        self._writes: list[_Write] = []
        self._writer, self._reader = ThreadPoolExecutor(1), ThreadPoolExecutor(1)
        self._look = self._caught_up = self._writer.submit(lambda: None)
        self._looked_at = self._expired_at = time()  # the wall clock goes on while a Mac sleeps

    @property
    def being_written(self) -> dict[Entry, int]:
        """Entries that stay in memory and can be forked from, even if they have been evicted, and
        the bytes of their prefixes."""
        self._writes = [write for write in self._writes if not write.result.done()]
        return {write.entry: write.prefix_bytes for write in self._writes}

    def write_when_idle(self, entry: Entry) -> None:
        self._due[entry] = monotonic() + _IDLE_SECONDS

    def cancel_writes(self, entry: Entry) -> None:
        """The entry's buffers are about to be written to, so they must be let go."""
        self._due.pop(entry, None)
        for write in [write for write in self._writes if write.entry.prefix is entry.prefix]:
            write.unwritten.clear()
            self._writes.remove(write)

    def write_before_eviction(self, entry: Entry) -> None:
        """The entry, or one of its lasting points, is about to be dropped from memory."""
        if entry in self._due:
            self._write(entry)

    def is_worth_waiting_for(self, seconds_so_far: float) -> bool:
        """Not for long, and not while it is stuck in a write that was given up."""
        return seconds_so_far < _PATIENCE_SECONDS and self._caught_up.done()

    def give_up(self, entries: list[Entry]) -> None:
        """Frees these entries' memory, and leaves them unsaved."""
        _log.warning("The disk is behind, so an evicted conversation is not saved.")
        for entry in entries:
            self.cancel_writes(entry)
        self._caught_up = self._writer.submit(lambda: None)

    def do_what_is_due(self) -> None:
        if not self.being_written and self._due:
            entry, due = next(iter(self._due.items()))
            if monotonic() >= due:
                self._write(entry)
        if abs((now := time()) - self._looked_at) >= _LOOK_SECONDS and self._look.done():
            if expires := abs(now - self._expired_at) >= _EXPIRY_SECONDS:
                self._expired_at = now
            self._look, self._looked_at = self._writer.submit(self._look_after, expires), now

    def close(self) -> None:
        """Writes all that is unwritten, and waits for that."""
        if self._due:
            _log.info("Saving the prefix cache.")
        for entry in list(self._due):
            with suppress(RuntimeError):  # the GPU's, which leaves the others to be saved
                self._write(entry)
        self._reader.shutdown()
        self._writer.shutdown()
        self._writes.clear()

    def longer_points(self, job: Job, cached: int) -> list[Name]:
        """The stored points for the job that are worth reading, when memory has `cached` tokens."""
        return self._points.matching(job.prompt.key, int(cached * (1 + _LEAST_GAIN)) + 1)

    def fetch(self, job: Job, points: list[Name], when_done: Callable[[], None]) -> Fetch:
        """Starts to read the first of `points` that is whole."""
        note_files = partial(job.retention.add_files, remover=self._remove)
        reader = Reader(job.prompt.key, lambda: not job.cancelled, note_files)

        def first_whole() -> Loader | None:
            note_files(points)
            return self._read_first(points, reader)

        result = self._reader.submit(first_whole)
        result.add_done_callback(lambda _: when_done())
        return Fetch(job, result)

    def drop(self, fetch: Fetch) -> None:
        """Its job has gone. What this process has read for it goes with the fetch itself."""

    def _read_first(self, points: list[Name], reader: Reader) -> Loader | None:
        for point in points:
            if parts := self._points.read(point, reader):
                return partial(_load, list(map(Loaded.of, parts)), point.length)
        return None

    def _look_after(self, expires: bool) -> None:
        self._points.look_after(expires)

    def _remove(self, names: set[Name]) -> None:
        """Removes files, after any write that is under way, and waits. Any thread may call it."""
        try:
            removal = self._writer.submit(self._points.remove, names)
        except RuntimeError:  # it is closed, as its model has been unloaded
            self._writer.shutdown()
            self._points.remove(names)
        else:
            removal.result()

    def _write(self, entry: Entry) -> None:
        del self._due[entry]
        prefix, lasting = entry.prefix, entry.lasting_points
        points = [each for each in lasting if each.nbytes <= _MOST_STATE_PER_TOKEN * each.length]
        if not (points and entry.retention.may_be_written):
            return
        try:
            unwritten = {point.length: _parts(prefix, point) for point in points}
        except Exception as error:  # a kind of cache that we do not know can hold anything
            if as_gpu_error(error):
                raise
            _log.warning("This model's caches cannot be saved on disk: %s", error)
            return
        written = Entry(prefix, points, retention=entry.retention)
        result = self._start_write(written, prefix.key[: points[-1].length], unwritten)
        self._writes.append(_Write(written, prefix.nbytes, unwritten, result))

    def _start_write(self, entry: Entry, key: list[int], unwritten: Unwritten) -> Future[None]:
        retention = entry.retention
        note_files = partial(retention.add_files, remover=self._remove)
        arguments = key, unwritten, note_files, lambda: retention.may_be_written
        return self._writer.submit(write_points, self._points, *arguments)


def write_points(
    stored: StoredPoints,
    key: list[int],
    unwritten: Unwritten,
    note_files: Callable[[list[Name]], None],
    is_allowed: Callable[[], bool] = lambda: True,
) -> None:
    """Writes the points of one conversation, and empties `unwritten`. A failure is only logged."""

    def parts_at(length: int) -> list[Contents]:
        return unwritten.get(length, []) if is_allowed() else []

    try:
        # The longest first, so that in a full folder the system turn outlasts it.
        for length in sorted(unwritten, reverse=True):
            if files := stored.plan(key[:length], parts_at(length)):
                note_files([each.name for each in files])
                stored.write(files, partial(parts_at, length))
    except Exception as error:  # a full disk, as a rule; safetensors has its own errors
        _log.warning("A saved point was not written to disk: %s", error)
    finally:
        unwritten.clear()


def _load(parts: list[Loaded], length: int, prefix: Prefix, tokens: list[int]) -> None:
    prefix.load([each for part in parts for each in part.dump()], tokens[:length])


def _parts(prefix: Prefix, point: SavedPoint) -> list[Contents]:
    """The target's caches, and the drafter's context if there is any."""
    caches, *states = prefix.dump(point)
    target, context = Contents.of([caches], point.length), Contents.of(states, point.length)
    return [target, context] if context.nbytes else [target]
