"""The folder of saved points: which files are ours, how they are written, and when they age.

The files and their times are all the state there is, so several servers can share a folder.
"""

import os
import re
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple, Self

from ...system.backups import TAG_NAME, exclude_folder, exclude_from_time_machine, remove_tag
from ...system.files import whole_file
from ...system.store import cache_folder, expanded

USUAL_DAYS = 7
KINDS = ("segment", "context", "point")  # in the order in which a point's files are written

_NAME = re.compile(
    rf"([0-9a-f]{{16}})-({'|'.join(KINDS)})-([1-9][0-9]{{0,9}})-([0-9a-f]{{32}})\.safetensors"
)
_STAGING = re.compile(r"\.dflash2-writing-([0-9]{1,9})")
# What may stand beside the points in a folder that is all ours. Finder leaves the last.
_BESIDE = re.compile(rf"{_STAGING.pattern}|\.?{re.escape(TAG_NAME)}.*|\.DS_Store")


class Name(NamedTuple):
    fingerprint: str  # of the model that it belongs to
    kind: str
    length: int  # of the prefix that it ends
    digest: str  # of that prefix

    def __str__(self) -> str:
        return f"{self.fingerprint}-{self.kind}-{self.length}-{self.digest}.safetensors"

    @classmethod
    def parse(cls, text: str) -> Self | None:
        match = _NAME.fullmatch(text)
        return cls(match[1], match[2], int(match[3]), match[4]) if match else None


class Listed(NamedTuple):
    used_at: int  # in nanoseconds
    name: Name
    size: int


class Folder:
    def __init__(self, path: Path | None = None, days: float = USUAL_DAYS) -> None:
        """A file that has not been used for `days` is removed by `expire`."""
        self.path = expanded(path) if path else cache_folder() / "prefixes"
        self.days, self._is_default = days, path is None

    def prepare(self) -> None:
        """Makes the folder, and removes what is too old or was left half written."""
        self.make()
        self._remove_half_written()
        with suppress(OSError):  # a folder that we may only read still serves
            self.expire()

    @property
    def is_all_ours(self) -> bool:
        """Only then may backups be told to skip it, as they would skip its other files too."""
        names = (each.name for each in self._entries())
        return self._is_default or all(_NAME.fullmatch(n) or _BESIDE.fullmatch(n) for n in names)

    def path_of(self, name: Name) -> Path:
        return self.path / str(name)

    def names(self) -> list[Name]:
        """Those of our files. We make no link or folder with such a name, so those are not."""
        files = (each.name for each in self._entries() if each.is_file(follow_symlinks=False))
        return list(filter(None, map(Name.parse, files)))

    def listing(self) -> list[Listed]:
        """Our files, the least recently used first."""
        return sorted(filter(None, map(self.listed, self.names())))

    def listed(self, name: Name) -> Listed | None:
        try:
            status = self.path_of(name).lstat()
        except FileNotFoundError:  # another server has just removed it
            return None
        return Listed(status.st_mtime_ns, name, status.st_size)

    def changed_at(self) -> int:
        """When a file was last added or removed, in nanoseconds; 0 if there is no folder."""
        try:
            return self.path.stat().st_mtime_ns
        except FileNotFoundError:
            return 0

    @contextmanager
    def staged(self, name: Name) -> Iterator[Path]:
        """A path to write to. The file gets its name, for its owner alone, once it is whole."""
        staging = self.path / f".dflash2-writing-{os.getpid()}"
        staging.mkdir(mode=0o700, exist_ok=True)
        try:
            with whole_file(self.path_of(name), staging / str(name)) as path:
                yield path
                path.chmod(0o600)
                exclude_from_time_machine(path)  # for a folder that is not all ours
        finally:
            shutil.rmtree(staging, ignore_errors=True)

    def touch(self, names: list[Name]) -> None:
        """Marks these files as just used. Of them, the last will be the first to go."""
        now = time.time_ns()
        for rank, name in enumerate(reversed(names)):
            with suppress(OSError):
                os.utime(self.path_of(name), ns=(now, now + 1000 * rank))

    def expire(self) -> None:
        oldest = time.time_ns() - self.days * 86_400 * 10**9
        for each in self.listing():
            if each.used_at < oldest:
                self.remove(each.name)

    def remove(self, name: Name) -> None:
        self.path_of(name).unlink(missing_ok=True)

    def clear(self) -> None:
        for name in self.names():
            self.remove(name)
        self._remove_half_written()
        remove_tag(self.path)

    def make(self) -> None:
        """Makes the folder, and marks it for backups to skip."""
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not (self.path / TAG_NAME).exists() and self.is_all_ours:
            with suppress(OSError):  # then no point can be written either
                exclude_folder(self.path)

    def _remove_half_written(self) -> None:
        for each in self._entries():
            if (staging := _STAGING.fullmatch(each.name)) and not _is_running(int(staging[1])):
                shutil.rmtree(each.path, ignore_errors=True)  # it follows no link

    def _entries(self) -> list[os.DirEntry[str]]:
        try:
            return list(os.scandir(self.path))
        except (FileNotFoundError, NotADirectoryError):
            return []


def _is_running(process: int) -> bool:
    try:
        os.kill(process, 0)  # signal 0 only asks
    except ProcessLookupError:
        return False
    except PermissionError:  # it is another user's
        return True
    return True
