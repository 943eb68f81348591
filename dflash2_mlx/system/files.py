"""Reading files, with errors that name the file, and writing them whole or not at all."""

import json
import os
import re
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from ..errors import DFlashError

_LFS_POINTER = b"version https://git-lfs"
# The largest real ones, the indexes of mixture-of-experts models, are near 15 MB.
_MAX_JSON_BYTES = 64 * 2**20


def read_json(path: Path) -> dict[str, Any]:
    """The JSON object in a file, which may start with a byte-order mark."""
    check_present(path)
    if path.stat().st_size > _MAX_JSON_BYTES:
        raise DFlashError(f"{path} is over 64 MiB, too large for a config. Download it again.")
    try:
        value = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise DFlashError(
            f"{path} is not valid JSON ({error}). Repair it or download it again."
        ) from None
    if not isinstance(value, dict):
        raise DFlashError(f"{path} must hold a JSON object. Repair it or download it again.")
    return value


def write_whole(path: Path, text: str) -> None:
    with whole_file(path) as staged:
        staged.write_text(text, encoding="utf-8")


@contextmanager
def whole_file(path: Path, staged: Path | None = None) -> Iterator[Path]:
    """Yields a path to write to, by default a hidden one. On success that file becomes `path`."""
    staged = staged or path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        yield staged
        staged.replace(path)
    finally:
        staged.unlink(missing_ok=True)


def check_present(path: Path) -> None:
    try:
        with path.open("rb") as file:
            start = file.read(len(_LFS_POINTER))
    except FileNotFoundError:
        raise DFlashError(f"{path} is missing. Check the path, or download it again.") from None
    except OSError as error:
        raise DFlashError(f"{path} cannot be read: {error.strerror}.") from None
    if start == _LFS_POINTER:
        raise DFlashError(
            f"{path} is a Git LFS pointer, not the file itself. "
            f"Run `git lfs pull` in {path.parent}."
        )


def check_safetensors(path: Path) -> None:
    """Refuses a missing or damaged file.

    Reads the header alone. MLX would fail later and less clearly on a cut-off file.
    """
    check_present(path)
    try:
        with safe_open(path, framework="numpy"):
            pass
    except (SafetensorError, OSError) as error:
        raise DFlashError(
            f"{path} is cut off or damaged ({path.stat().st_size:,} bytes; {error}). "
            "Delete it and download it again."
        ) from None


def folder_bytes(folder: Path) -> int:
    """The size of the files in and under it. A file counts once, however many links it has."""
    files = {path.resolve() for path in folder.rglob("*") if path.is_file()}
    return sum(path.stat().st_size for path in files)


def shard_names(names: list[str]) -> list[str]:
    """`names`, and all the shards that one like `model-00001-of-00003.safetensors` implies."""
    implied = set(names)
    for name in names:
        if shard := re.fullmatch(r"(.*-)\d{5}(-of-(\d{5})\.safetensors)", name):
            # A few checkpoints count from 0, and some of those end one short of the total.
            first = 0 if f"{shard[1]}00000{shard[2]}" in names else 1
            implied |= {f"{shard[1]}{first + n:05}{shard[2]}" for n in range(int(shard[3]))}
    return sorted(implied)


@contextmanager
def whole_folder(destination: Path) -> Iterator[Path]:
    """Yields a hidden folder to fill. On success its files are in `destination`, in place of
    any with the same names; other files there stay."""
    stem = f".{destination.name[:100]}.{secrets.token_hex(4)}"
    parent = destination if destination.exists() else destination.parent
    staged, replaced = (parent / f"{stem}.{kind}" for kind in ("partial", "old"))
    new_parents = [folder for folder in staged.parents if not folder.exists()]  # innermost first
    try:
        staged.mkdir(parents=True)
        yield staged
        for path in staged.iterdir():
            with path.open("rb") as file:
                os.fsync(file.fileno())  # a full disk may show only now
        if destination.exists():
            _merge(staged, destination, replaced)
        else:
            staged.rename(destination)
    finally:
        shutil.rmtree(staged, ignore_errors=True)
        for folder in new_parents:
            with suppress(OSError):  # after a success they are not empty
                folder.rmdir()


def _merge(staged: Path, destination: Path, replaced: Path) -> None:
    names = [path.name for path in staged.iterdir()]
    present = [name for name in names if os.path.lexists(destination / name)]
    moves = [(destination / name, replaced / name) for name in present]
    moves += [(staged / name, destination / name) for name in names]
    replaced.mkdir()
    try:
        for origin, place in moves:
            origin.rename(place)
    except BaseException:
        for origin, place in reversed(moves):
            if os.path.lexists(place) and not os.path.lexists(origin):
                place.rename(origin)
        replaced.rmdir()
        raise
    shutil.rmtree(replaced, ignore_errors=True)
