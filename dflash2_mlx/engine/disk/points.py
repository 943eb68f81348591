"""One model's saved points as files: segments of KV that they share, and a file for the rest."""

import errno
import hashlib
import json
import logging
import os
from collections.abc import Callable, Iterable
from contextlib import suppress

import numpy as np
from safetensors import SafetensorError

from . import file
from .contents import Contents
from .file import Tensors
from .folder import Folder, Name

_log = logging.getLogger("dflash2_mlx")
_SEGMENT = 512  # tokens, or 34 MB of Qwen3.8's KV. The rows past the last one go with the point
_HEADER_BYTES = 2**16  # allowed for, in making room for a file


class StoredPoints:
    """It uses no MLX, so any thread may call it. A `key` is a prompt's or a prefix's."""

    def __init__(self, folder: Folder, budget: int, fingerprint: str, model_name: str) -> None:
        self._folder, self._budget = folder, budget
        self._fingerprint, self._model_name = fingerprint, model_name

    def matching(self, key: list[int], least: int) -> list[Name]:
        """The points of `least` tokens or more that `key` goes on from, the longest first."""
        try:
            stored = {name for name in self._folder.names() if name.kind == "point"}
        except OSError as error:
            _log.warning("The saved points on disk cannot be listed: %s.", error)
            return []
        lengths = sorted({name.length for name in stored if least <= name.length < len(key)})
        return [name for name in self._names("point", key, lengths)[::-1] if name in stored]

    def files_of(self, key: list[int], contents: Contents) -> list[Name]:
        """The segments of the point at the end of `key`, and then the point itself."""
        return [*self._segments(key, contents.rows), *self._names("point", key, [len(key)])]

    def write(self, key: list[int], contents: Contents, is_wanted: Callable[[], bool]) -> None:
        """Writes what the folder lacks of the point at the end of `key`, for as long as wanted."""
        *segments, point = names = self.files_of(key, contents)
        whole = contents.nbytes + _HEADER_BYTES * len(names)
        if whole > self._budget:
            _log.info("%d tokens are too many for --prefix-cache-disk-gb, and not saved.", len(key))
            return
        # On a disk that has filled up, old points make room, or no new one would ever be saved.
        if whole > (room := min(self._budget, self._folder.possible_bytes())):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(self._folder.path))
        files = {
            name: _rows(contents.rows, name.length - _SEGMENT, name.length) for name in segments
        }
        files[point] = _rows(contents.rows, _SEGMENT * len(segments), len(key)) | contents.state
        missing = [name for name in names if not self._folder.path_of(name).exists()]
        needed = sum(each.nbytes for name in missing for each in files[name].values())
        self._folder.touch(names)
        self._folder.shrink(room - needed - _HEADER_BYTES * len(missing))
        notes = {
            "model": self._model_name,
            "outline": json.dumps(contents.outline),
            "segments": " ".join(name.digest for name in segments),
        }
        for name in missing:  # the point comes last, so one that is there can be read
            if not is_wanted():
                return
            with self._folder.staged(name) as path:
                file.write(path, files[name], notes if name == point else {})
        self._folder.touch(names)  # so a segment outlasts every point that needs it
        self._folder.shrink(self._budget)  # another server may have used the room

    def read(self, key: list[int], point: Name, is_wanted: Callable[[], bool]) -> Contents | None:
        """None if it is no longer wanted, or if one of its files is missing or wrong."""
        name = point
        try:
            state, notes = file.read(self._folder.path_of(point))
            tails = {each: state.pop(each) for each in list(state) if each.startswith("rows.")}
            segments = self._segments(key[: point.length], tails)
            self._folder.touch([*segments, point])
            rows = {each: _room_for(point.length, tail) for each, tail in tails.items()}
            _fill(_rows(rows, _SEGMENT * len(segments), point.length), tails)
            for name in segments:
                if not is_wanted():
                    return None
                tensors, _ = file.read(self._folder.path_of(name))
                _fill(_rows(rows, name.length - _SEGMENT, name.length), tensors)
            return Contents(json.loads(notes["outline"]), rows, state)
        except Exception as error:  # the file can hold anything
            _log.warning("A saved point is lost, as %s cannot be used: %s", name, error)
            with suppress(OSError):  # removed, so that they can be written anew
                self._folder.remove(point)
                self._folder.remove(name)
            return None

    def remove(self, names: set[Name]) -> None:
        """Removes these files, and their points' segments, but none that another point needs."""
        stored = [name for name in self._folder.names() if name.fingerprint == self._fingerprint]
        points = {name for name in stored if name.kind == "point"}
        own, others = points & names, points - names
        segments = {name.digest for name in stored if name in names} | self._segments_noted_in(own)
        segments -= self._segments_noted_in(others)
        for name in stored:
            if name in own or (name.kind == "segment" and name.digest in segments):
                self._folder.remove(name)

    def expire(self) -> None:
        try:
            self._folder.expire()
        except OSError as error:
            _log.warning("Old saved points cannot be removed: %s.", error)

    def _segments_noted_in(self, points: set[Name]) -> set[str]:
        """The digests of the segments that these points say they need."""
        digests: set[str] = set()
        for point in points:
            with suppress(OSError, SafetensorError):
                notes = file.unchecked_notes(self._folder.path_of(point))
                digests.update(notes.get("segments", "").split())
        return digests

    def _segments(self, key: list[int], rows: Tensors) -> list[Name]:
        # The same tokens have other rows before and after the KV cache is quantized.
        layout = [[name, rows[name].dtype.name, rows[name].shape[3]] for name in sorted(rows)]
        ends = range(_SEGMENT, len(key) + 1, _SEGMENT) if rows else ()
        return self._names("segment", key, ends, json.dumps(layout))

    def _names(
        self, kind: str, key: list[int], ends: Iterable[int], layout: str = ""
    ) -> list[Name]:
        """The name for each of those beginnings of `key`. The ends must rise."""
        digest, start, names = hashlib.sha256(layout.encode()), 0, []
        for end in ends:
            digest.update(np.array(key[start:end], "<i8").data)
            names.append(Name(self._fingerprint, kind, end, digest.hexdigest()[:32]))
            start = end
        return names


def _rows(tensors: Tensors, start: int, end: int) -> Tensors:
    return {name: each[:, :, start:end] for name, each in tensors.items()}


def _room_for(tokens: int, like: np.ndarray) -> np.ndarray:
    return np.empty((*like.shape[:2], tokens, like.shape[3]), like.dtype)


def _fill(views: Tensors, tensors: Tensors) -> None:
    for name, view in views.items():
        view[...] = tensors[name]
