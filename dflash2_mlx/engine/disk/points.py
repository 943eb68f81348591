"""One model's saved points as files.

A point has two parts: the target's caches, and the drafter's context, which it can do without.
Each part is segments of KV that points share, and a file for the rest, its head.
"""

import errno
import hashlib
import json
import logging
import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from . import file
from .contents import Contents
from .file import Damaged, Tensors
from .fingerprint import Fingerprint
from .folder import KINDS, Name
from .index import Index

_log = logging.getLogger("dflash2_mlx")
_SEGMENT = 512  # tokens, or 34 MB of Qwen3.8's KV. The rows past the last one go with the head
_HEADER_BYTES = 2**16  # allowed for, in making room for a file


class Reader(NamedTuple):
    """Whom a point is read for."""

    key: list[int]
    is_waiting: Callable[[], bool]
    note_files: Callable[[list[Name]], None]  # is told of those that hold its text


class _Shelf(NamedTuple):
    """How the files of one kind of part are named."""

    fingerprint: str
    kind: str  # of its heads
    salt: str = ""  # enters every digest
    format: str = file.FORMAT

    def heads(self, key: list[int], ends: Iterable[int]) -> list[Name]:
        """The name for each of those beginnings of `key`. The ends must rise."""
        tokens = np.array(key, "<i8").data
        digest, start, names = hashlib.sha256(self.salt.encode()), 0, []
        for end in ends:
            digest.update(tokens[start:end])
            names.append(Name(self.fingerprint, self.kind, end, digest.hexdigest()[:32]))
            start = end
        return names

    def segments(self, key: list[int], rows: Tensors) -> list[Name]:
        # The same tokens have other rows before and after the KV cache is quantized.
        layout = [[name, rows[name].dtype.name, rows[name].shape[3]] for name in sorted(rows)]
        ends = range(_SEGMENT, len(key) + 1, _SEGMENT) if rows else ()
        return self._replace(kind="segment", salt=self.salt + json.dumps(layout)).heads(key, ends)


class Planned(NamedTuple):
    """A file of a point that is to be written. It holds none of the point's memory."""

    name: Name
    part: int
    start: int  # its first row
    size: int
    notes: dict[str, str]


class StoredPoints:
    """It uses no MLX. One thread writes and removes, and any other may look up and read.

    A `key` is a prompt's or a prefix's.
    """

    def __init__(self, index: Index, budget: int, own: Fingerprint, model_name: str) -> None:
        self._index, self._folder, self.budget = index, index.folder, budget
        self._model_name = model_name
        self._target = _Shelf(own.target, "point")
        self._context = _Shelf(own.target, "context", own.context)
        self._adopted = _Shelf(own.adopted, "point", format="1")

    def matching(self, key: list[int], least: int) -> list[Name]:
        """The points of `least` tokens or more that `key` goes on from, the longest first.

        It asks no disk, and takes one short hash for each token at most.
        """
        lengths = sorted(self._index.point_lengths.intersection(range(least, len(key))))
        if not lengths:
            return []
        return [
            each
            for name in self._target.heads(key, lengths)[::-1]
            for each in (name, Name(self._adopted.fingerprint, *name[1:]))
            if each in self._index
        ]

    def plan(self, key: list[int], parts: list[Contents]) -> list[Planned]:
        """The files of the point at the end of `key`. Each comes after all that it needs."""
        (point,), files = self._target.heads(key, [len(key)]), []
        shelves = zip((self._target, self._context), parts, strict=False)
        for number, (shelf, part) in enumerate(shelves):
            segments, (head,) = shelf.segments(key, part.rows), shelf.heads(key, [len(key)])
            size = sum(each.nbytes for each in _rows(part.rows, 0, _SEGMENT).values())
            files += [Planned(name, number, name.length - _SEGMENT, size, {}) for name in segments]
            notes = {
                "model": self._model_name,
                "outline": json.dumps(part.outline),
                "point": point.digest,
                "segments": " ".join(name.digest for name in segments),
            }
            rest = part.nbytes - size * len(segments)
            files.append(Planned(head, number, _SEGMENT * len(segments), rest, notes))
        return sorted(files, key=lambda each: KINDS.index(each.name.kind))

    def write(self, files: list[Planned], parts: Callable[[], list[Contents]]) -> None:
        """Writes those files that the folder lacks, for as long as `parts` gives any.

        The parts are asked for anew with each file, so their owner can let go of them at any time.
        """
        names = [each.name for each in files]
        if (whole := _room_needed(files)) > self.budget:
            tokens = names[-1].length
            _log.info("%d tokens are too many for --prefix-cache-disk-gb, and not saved.", tokens)
            return
        # On a disk that has filled up, old points make room, or no new one would ever be saved.
        if whole > (room := min(self.budget, self._index.possible_bytes())):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(self._folder.path))
        missing = [each for each in files if not self._folder.path_of(each.name).exists()]
        self._folder.touch(names)
        self._index.shrink(room - _room_needed(missing))
        for each in missing:
            if (tensors := _tensors_of(each, parts())) is None:
                return
            with self._index.staged(each.name) as path:
                file.write(path, tensors, each.notes)
        self._folder.touch(names)  # so a segment outlasts every point that needs it
        self._index.shrink(self.budget)  # another server may have used the room

    def read(self, point: Name, reader: Reader) -> list[Contents]:
        """The point's parts: none for a miss, and no context unless this drafter has saved one."""
        if point.fingerprint == self._adopted.fingerprint:
            return self._read_part(self._adopted, point.length, reader)
        if not (target := self._read_part(self._target, point.length, reader)):
            return []
        return target + self._read_part(self._context, point.length, reader)

    def remove(self, names: set[Name]) -> None:
        """Removes these files, and with a point its segments and any drafter's context, but no
        segment that another point needs."""
        ours = (self._target.fingerprint, self._adopted.fingerprint)
        stored = [name for name in self._folder.names() if name.fingerprint in ours]
        notes = {name: self._notes(name) for name in stored if name.kind != "segment"}
        points = {name.digest for name in names if name.kind == "point"}
        own = {head for head, its in notes.items() if its.get("point", head.digest) in points}

        def segments_of(heads: Iterable[Name]) -> set[str]:
            return {each for head in heads for each in notes[head].get("segments", "").split()}

        segments = {name.digest for name in names} | segments_of(own)
        segments -= segments_of(notes.keys() - own)
        for name in stored:
            if name.digest in segments if name.kind == "segment" else name in own or name in names:
                self._index.remove(name)

    def look_after(self, expires: bool) -> None:
        """Learns what other processes have changed, and with `expires` removes old files."""
        try:
            if expires:
                self._index.expire()
            self._index.catch_up()
        except OSError as error:
            level = logging.WARNING if expires else logging.DEBUG  # or it would fill the log
            _log.log(level, "Saved points cannot be listed, or old ones removed: %s.", error)

    def _read_part(self, shelf: _Shelf, length: int, reader: Reader) -> list[Contents]:
        """The part, or nothing if it is not wanted any more, not there, or cannot be read."""
        key = reader.key[:length]
        head = name = shelf.heads(key, [length])[0]
        try:
            state, notes = file.read(self._folder.path_of(head), shelf.format)
            tails = {each: state.pop(each) for each in list(state) if each.startswith("rows.")}
            segments = shelf.segments(key, tails)
            reader.note_files([*segments, head])
            self._folder.touch([*segments, head])
            rows = {each: _room_for(length, tail) for each, tail in tails.items()}
            _fill(_rows(rows, _SEGMENT * len(segments), length), tails)
            for name in segments:
                if not reader.is_waiting():
                    return []
                tensors, _ = file.read(self._folder.path_of(name), shelf.format)
                _fill(_rows(rows, name.length - _SEGMENT, name.length), tensors)
            return [Contents(json.loads(notes["outline"]), rows, state)]
        except FileNotFoundError as error:
            if name != head:
                self._discard(head, name, error)
        except (Damaged, LookupError, ValueError) as error:  # its tensors may have any shape
            self._discard(head, name, error)
        except (OSError, MemoryError) as error:
            _log.warning("A saved point is passed over, as %s cannot be read now: %r", name, error)
        return []

    def _discard(self, head: Name, faulty: Name, error: Exception) -> None:
        """Removes both files, so that they can be written anew."""
        _log.warning("A saved %s is lost, as %s cannot be used: %s", head.kind, faulty, error)
        with suppress(OSError):
            self._folder.remove(head)
            self._folder.remove(faulty)

    def _notes(self, head: Name) -> dict[str, str]:
        try:
            return file.unchecked_notes(self._folder.path_of(head))
        except OSError:  # what a client has deleted must go all the same
            return {}


def _room_needed(files: list[Planned]) -> int:
    return sum(each.size + _HEADER_BYTES for each in files)


def _tensors_of(planned: Planned, parts: list[Contents]) -> Tensors | None:
    """Rows are copied, as a view would keep the whole KV in memory while the disk stalls."""
    if not parts:
        return None
    part = parts[planned.part]
    rows = _rows(part.rows, planned.start, planned.name.length)
    state = {} if planned.name.kind == "segment" else part.state
    return {name: each.copy() for name, each in rows.items()} | state


def _rows(tensors: Tensors, start: int, end: int) -> Tensors:
    return {name: each[:, :, start:end] for name, each in tensors.items()}


def _room_for(tokens: int, like: np.ndarray) -> np.ndarray:
    return np.empty((*like.shape[:2], tokens, like.shape[3]), like.dtype)


def _fill(views: Tensors, tensors: Tensors) -> None:
    for name, view in views.items():
        view[...] = tensors[name]
