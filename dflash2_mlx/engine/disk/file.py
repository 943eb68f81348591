"""One file of the folder: safetensors with a format, its own name and a checksum.

Only NumPy is used here, so any thread may call it. `safe_open` is not: it maps the file, so one
that is cut short meanwhile ends the process, and it reports any failure to open as a missing file.
"""

import hashlib
import io
import json
from pathlib import Path
from typing import BinaryIO

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load, save_file

FORMAT = "2"
_MOST_HEADER_BYTES = 2**24

Tensors = dict[str, np.ndarray]


class Damaged(Exception):
    """The file is not what was written under its name."""


def write(path: Path, tensors: Tensors, notes: dict[str, str]) -> None:
    tensors = {name: np.ascontiguousarray(each) for name, each in tensors.items()}
    metadata = notes | {"format": FORMAT, "name": path.name}
    save_file(tensors, path, metadata | {"sha256": _checksum(tensors, metadata)})


def read(path: Path, format: str = FORMAT) -> tuple[Tensors, dict[str, str]]:
    """The tensors and notes. An `OSError` says nothing about the file's contents."""
    data = path.read_bytes()
    metadata = _metadata(io.BytesIO(data))
    if metadata.get("format") != format:
        raise Damaged(f"its format is {metadata.get('format')!r:.20}, not {format}")
    # The fingerprint is left out, as a file of format 1 has been given another.
    if metadata.get("name", "").partition("-")[2] != path.name.partition("-")[2]:
        raise Damaged("it was written for another prompt")
    if format == FORMAT and metadata["name"] != path.name:
        raise Damaged("it was written for another model")
    try:
        tensors = load(data)
    except (SafetensorError, KeyError) as error:  # the latter for a type that NumPy lacks
        raise Damaged(error) from None
    if metadata.pop("sha256", None) != _checksum(tensors, metadata):
        raise Damaged("its checksum is wrong")
    return tensors, metadata


def unchecked_notes(path: Path) -> dict[str, str]:
    """The notes in the header. A file that is gone or has no header has none."""
    try:
        with path.open("rb") as file:
            return _metadata(file)
    except (FileNotFoundError, Damaged):
        return {}


def _metadata(file: BinaryIO) -> dict[str, str]:
    size = min(int.from_bytes(file.read(8), "little"), _MOST_HEADER_BYTES)
    try:
        return {key: str(note) for key, note in json.loads(file.read(size))["__metadata__"].items()}
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise Damaged("its header is cut off or wrong") from None


def _checksum(tensors: Tensors, metadata: dict[str, str]) -> str:
    shapes = {name: [each.dtype.name, each.shape] for name, each in tensors.items()}
    checksum = hashlib.sha256(json.dumps([metadata, shapes], sort_keys=True).encode())
    for name in sorted(tensors):
        checksum.update(tensors[name].data)
    return checksum.hexdigest()
