"""One file of the folder: safetensors with a format, its own name and a checksum.

Only NumPy is used here, so any thread may call it.
"""

import hashlib
import json
from pathlib import Path

import numpy as np
from safetensors import safe_open
from safetensors.numpy import save_file

FORMAT = "1"

Tensors = dict[str, np.ndarray]


def write(path: Path, tensors: Tensors, notes: dict[str, str]) -> None:
    tensors = {name: np.ascontiguousarray(each) for name, each in tensors.items()}
    metadata = notes | {"format": FORMAT, "name": path.name}
    save_file(tensors, path, metadata | {"sha256": _checksum(tensors, metadata)})


def read(path: Path) -> tuple[Tensors, dict[str, str]]:
    """The tensors and notes. Raises if they are not exactly what was written under that name."""
    with safe_open(path, framework="numpy") as file:
        metadata, names = file.metadata() or {}, file.keys()
        if metadata.get("format") != FORMAT:
            raise ValueError(f"its format is {metadata.get('format')!r:.20}, not {FORMAT}")
        if metadata.get("name") != path.name:
            raise ValueError("it was written for another model or prompt")
        tensors = {name: file.get_tensor(name) for name in names}
    if metadata.pop("sha256", None) != _checksum(tensors, metadata):
        raise ValueError("its checksum is wrong")
    return tensors, metadata


def unchecked_notes(path: Path) -> dict[str, str]:
    with safe_open(path, framework="numpy") as file:
        return file.metadata() or {}


def _checksum(tensors: Tensors, metadata: dict[str, str]) -> str:
    shapes = {name: [each.dtype.name, each.shape] for name, each in tensors.items()}
    checksum = hashlib.sha256(json.dumps([metadata, shapes], sort_keys=True).encode())
    for name in sorted(tensors):
        checksum.update(tensors[name].data)
    return checksum.hexdigest()
