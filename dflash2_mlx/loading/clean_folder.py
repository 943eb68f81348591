"""A checkpoint's folder in a form that mlx-lm and transformers read rightly."""

import glob
from codecs import BOM_UTF8
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

_TEXT_SUFFIXES = (".json", ".jinja", ".txt")


@contextmanager
def clean_folder(folder: Path) -> Iterator[Path]:
    """Yields `folder`, or if need be a temporary one of links, and of text without its marks.

    Those libraries refuse or skip a file with a byte-order mark, and take brackets in the path for
    a pattern. The user's files stay as they are, and MLX holds the weights' files open.
    """
    paths = list(folder.absolute().iterdir())
    marked = set(filter(_has_mark, paths))
    if not marked and glob.escape(str(folder)) == str(folder):
        yield folder
        return
    with TemporaryDirectory(prefix="dflash2-") as clean:
        for path in paths:
            if path in marked:
                Path(clean, path.name).write_bytes(path.read_bytes().removeprefix(BOM_UTF8))
            else:
                Path(clean, path.name).symlink_to(path)
        yield Path(clean)


def _has_mark(path: Path) -> bool:
    if path.suffix in _TEXT_SUFFIXES and path.is_file():
        with suppress(OSError), path.open("rb") as file:
            return file.read(len(BOM_UTF8)) == BOM_UTF8
    return False
