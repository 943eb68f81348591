"""What the folder holds, remembered so that no request has to list it."""

import heapq
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from .folder import Folder, Name


class Index:
    """Our own changes are noted as we make them. Another process's show in the folder's time of
    modification, and only then is it listed again.

    One thread changes it. Any thread may use `in` and `point_lengths`, which ask no disk.
    """

    def __init__(self, folder: Folder) -> None:
        self.folder = folder
        self.point_lengths: set[int] = set()  # of the points that are there, or once were
        self._sizes: dict[Name, int] = {}
        self._total = 0
        # A heap of the files by their last known use, which is checked when one comes to the top.
        self._by_use: list[tuple[int, Name]] = []
        self._changed_at: int | None = None
        self.catch_up()

    def __contains__(self, name: Name) -> bool:
        return name in self._sizes

    def catch_up(self) -> None:
        if (changed_at := self.folder.changed_at()) == self._changed_at:
            return
        names = set(self.folder.names())
        for name in self._sizes.keys() - names:
            self._forget(name)
        self._by_use = sorted(each for each in self._by_use if each[1] in names)
        for name in names - self._sizes.keys():
            self._note(name)
        self._changed_at = changed_at

    def expire(self) -> None:
        """Removes old files, and finds those that another process wrote just as we did."""
        self.folder.expire()
        self._changed_at = None
        self.catch_up()

    def possible_bytes(self) -> int:
        """What our files could take on this disk: what is free, and what they take now."""
        self.catch_up()
        if not self._sizes:  # its owner may have removed or cleared the folder
            self.folder.make()
        return shutil.disk_usage(self.folder.path).free + self._total

    @contextmanager
    def staged(self, name: Name) -> Iterator[Path]:
        """As `Folder.staged`."""
        with self._own_change():
            with self.folder.staged(name) as path:
                yield path
            self._note(name)

    def remove(self, name: Name) -> None:
        with self._own_change():
            self.folder.remove(name)
            self._forget(name)

    def shrink(self, budget: int) -> None:
        """Removes the least recently used files until the rest fit."""
        self.catch_up()
        while self._total > budget and self._by_use:
            used_at, name = heapq.heappop(self._by_use)
            listed = self.folder.listed(name)
            if listed and listed.used_at != used_at:
                heapq.heappush(self._by_use, (listed.used_at, name))
            else:
                self.remove(name)

    @contextmanager
    def _own_change(self) -> Iterator[None]:
        self.catch_up()
        yield
        self._changed_at = self.folder.changed_at()

    def _note(self, name: Name) -> None:
        if not (listed := self.folder.listed(name)):
            return
        self._total += listed.size - self._sizes.get(name, 0)
        self._sizes[name] = listed.size
        heapq.heappush(self._by_use, (listed.used_at, name))
        if name.kind == "point":
            self.point_lengths.add(name.length)

    def _forget(self, name: Name) -> None:
        self._total -= self._sizes.pop(name, 0)
