"""Saved points on several ranks. Each keeps its share of a point on its own disk.

Rank 0 decides what is written, read and removed. Only tokens, handles and the names of files cross
the link. What touches a cache is an order, and what waits for a disk is an errand.
"""

import logging
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from itertools import count
from typing import Any

from ...decoding.prefix import Prefix
from ...ranks.rank import Rank, order
from ...system.gpu_errors import as_gpu_error
from ...target.block import CacheId
from ...target.target import SnapshotId, Target
from ..entry import Entry
from .archive import Archive, Fetch, Loader, Unwritten, write_points
from .contents import Contents, Loaded
from .folder import Name
from .points import Reader, StoredPoints

_log = logging.getLogger("dflash2_mlx")

# How long a prompt waits for the followers' shares once rank 0 has read its own: these seconds, and
# as long as a disk would take that gives only so many tokens in a second.
_PATIENCE_SECONDS, _SLOWEST_TOKENS_PER_SECOND = 5, 2000


class ArchiveOfRanks(Archive):
    """Rank 0's archive. It has each follower's `DiskShare` do as it does."""

    def __init__(self, points: StoredPoints, rank: Rank) -> None:
        super().__init__(points)
        self._rank, self._errand, self._numbers = rank, rank.errands.start, count()

    def cancel_writes(self, entry: Entry) -> None:
        if any(written.prefix is entry.prefix for written in self.being_written):
            self._order("cancel_writes", entry.prefix.cache)
        super().cancel_writes(entry)

    def drop(self, fetch: Fetch) -> None:
        self._errand("forget")

    def _start_write(self, entry: Entry, key: list[int], unwritten: Unwritten) -> Future[None]:
        """It is done when all ranks have written, as the entry holds memory on a rank till then."""
        number, retention = next(self._numbers), entry.retention
        snapshots = [(point.length, point.snapshot) for point in entry.points]
        files = self._order("hold", number, entry.prefix.cache, snapshots, key)
        retention.add_files(_names(files), self._remove)
        # From the writer's thread, so that a removal either prevents it or comes after it.
        theirs = self._writer.submit(
            lambda: self._errand("write", number, retention.may_be_written)
        )
        super()._start_write(entry, key, unwritten)
        return self._writer.submit(_await, theirs)

    def _read_first(self, points: list[Name], reader: Reader) -> Loader | None:
        for point in points:
            theirs = self._errand("read", point, reader.key[: point.length])
            if not (own := super()._read_first([point], reader)):
                continue
            try:
                files = theirs.result(_PATIENCE_SECONDS + point.length / _SLOWEST_TOKENS_PER_SECOND)
            except TimeoutError:
                _log.warning("A saved point is passed over, as a follower's disk is too slow.")
                break
            reader.note_files(_names(files))
            if all(files):
                return partial(self._load, own)
        self._errand("forget")
        return None

    def _load(self, own: Loader, prefix: Prefix, tokens: list[int]) -> None:
        for fault in filter(None, self._order("load", prefix.cache)):
            raise ValueError(fault)
        own(prefix, tokens)

    def _look_after(self, expires: bool) -> None:
        super()._look_after(expires)
        if expires:
            self._errand("expire")

    def _remove(self, names: set[Name]) -> None:
        super()._remove(names)
        self._errand("remove", list(names)).result()

    def _order(self, name: str, *args: Any) -> list[Any]:
        return self._rank.ask(_in_turn, name, *args)[1:]


@order
def _in_turn(rank: Rank, name: str, *args: Any) -> Any:
    return rank.errands.handlers[name](*args) if rank.number else None


class DiskShare:
    """A follower's part in the archive. None of its methods waits for the disk."""

    def __init__(self, target: Target, points: StoredPoints) -> None:
        self._target, self._points = target, points
        self._writer, self._reader = ThreadPoolExecutor(1), ThreadPoolExecutor(1)
        self._held: dict[int, tuple[CacheId, list[int], Unwritten]] = {}
        self._fetched: list[Loaded] = []

    def serve(self, rank: Rank) -> None:
        orders = self.hold, self.cancel_writes, self.load
        errands = self.write, self.read, self.forget, self.remove, self.expire
        rank.errands.handlers |= {each.__name__: each for each in (*orders, *errands)}

    def hold(
        self, number: int, cache: CacheId, snapshots: list[tuple[int, SnapshotId]], key: list[int]
    ) -> list[Name]:
        """Keeps a conversation's points for `write`, and gives the files that they will have."""
        unwritten: Unwritten = {}
        self._held[number] = cache, key, unwritten
        try:
            for length, snapshot in snapshots:
                unwritten[length] = [Contents.of([self._target.dump(cache, snapshot)], length)]
            plans = [self._points.plan(key[:length], parts) for length, parts in unwritten.items()]
        except Exception as error:  # as in `Archive`: a kind of cache that only this rank has
            if as_gpu_error(error):
                raise
            _log.warning("This model's caches cannot be saved on disk: %s", error)
            unwritten.clear()
            return []
        return [each.name for files in plans for each in files]

    def write(self, number: int, is_allowed: bool) -> Future[None]:
        def write() -> None:
            _, key, unwritten = self._held[number]
            write_points(self._points, key, unwritten, lambda _: None, lambda: is_allowed)
            del self._held[number]

        return self._writer.submit(write)

    def cancel_writes(self, cache: CacheId) -> None:
        for written, _, unwritten in self._held.copy().values():
            if written == cache:
                unwritten.clear()

    def read(self, point: list[Any], key: list[int]) -> Future[list[Name]]:
        """Keeps the share for `load`, in place of any other. Gives its files; none for a miss."""
        self._fetched = fetched = list[Loaded]()

        def read() -> list[Name]:
            names: list[Name] = []
            reader = Reader(key, lambda: self._fetched is fetched, names.extend)
            fetched.extend(map(Loaded.of, self._points.read(Name(*point), reader)))
            return names if fetched else []

        return self._reader.submit(read)

    def load(self, cache: CacheId) -> str | None:
        """Takes empty caches to the point that was read last. Gives the fault, if there is one."""
        (share,), self._fetched = self._fetched, []
        try:
            self._target.load(cache, *share.dump())
        except Exception as error:  # it only sets arrays in place, so it is not the GPU's
            return repr(error)
        return None

    def forget(self) -> Future[None]:
        """Gives up the point that was read last, or is being read."""
        self._fetched = []
        return self._reader.submit(lambda: None)

    def remove(self, names: list[list[Any]]) -> Future[None]:
        return self._writer.submit(self._points.remove, set(_names([names])))

    def expire(self) -> Future[None]:
        return self._writer.submit(self._points.look_after, True)


def _await(started: Future[Future[Any]]) -> None:
    started.result().result()


def _names(of_each_rank: Iterable[Iterable[Any]]) -> list[Name]:
    """A name arrives as a plain list."""
    return [Name(*name) for names in of_each_rank for name in names]
