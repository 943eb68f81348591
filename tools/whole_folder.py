"""Writing a folder whole or not at all."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def whole_folder(destination: Path) -> Iterator[Path]:
    """Yields a hidden folder to fill, which takes the place of `destination` on success."""
    stem = f".{destination.name[:100]}.{secrets.token_hex(4)}"
    staged, replaced = (destination.with_name(f"{stem}.{kind}") for kind in ("partial", "old"))
    staged.mkdir(parents=True)
    try:
        yield staged
        for path in staged.iterdir():
            with path.open("rb") as file:
                os.fsync(file.fileno())  # a full disk may show only now
        if destination.exists():
            destination.rename(replaced)
        staged.rename(destination)
    finally:
        if replaced.exists() and not destination.exists():
            replaced.rename(destination)
        for leftover in (staged, replaced):
            shutil.rmtree(leftover, ignore_errors=True)
