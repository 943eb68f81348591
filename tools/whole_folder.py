"""Writing a folder whole or not at all."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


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
