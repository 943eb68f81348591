"""A checkpoint's folder in a form that mlx-lm, mlx-vlm and transformers read rightly."""

import glob
import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

_TEXT_SUFFIXES = (".json", ".jinja", ".txt")


@contextmanager
def clean_folder(folder: Path) -> Iterator[Path]:
    """Yields `folder`, or if need be a temporary one of links, with its text in plain UTF-8.

    Those libraries refuse or skip a file with a byte-order mark, and take brackets in the path for
    a pattern. The user's files stay as they are, and MLX holds the weights' files open.
    """
    encodings = {path: _encoding(path) for path in folder.absolute().iterdir()}
    if set(encodings.values()) <= {"utf-8"} and glob.escape(str(folder)) == str(folder):
        yield folder
        return
    with TemporaryDirectory(prefix="dflash2-") as clean:
        for path, encoding in encodings.items():
            if encoding == "utf-8":
                Path(clean, path.name).symlink_to(path)
            else:
                Path(clean, path.name).write_text(path.read_text(encoding, "replace"), "utf-8")
        yield Path(clean)


def _encoding(path: Path) -> str:
    if path.suffix in _TEXT_SUFFIXES and not path.name.startswith(".") and path.is_file():
        with suppress(OSError), path.open("rb") as file:
            return json.detect_encoding(file.read(4))
    return "utf-8"
