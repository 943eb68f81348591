"""Where a server's lines go: to a terminal, or to a file that is dated and bounded."""

import io
import logging
import os
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from logging.handlers import RotatingFileHandler
from pathlib import Path
from typing import Any

from ..errors import DFlashError
from ..system.gpu_errors import GpuError

_FILE_BYTES, _OLDER_FILES = 5 * 10**6, 3
_STDERR = 2


class _Files(RotatingFileHandler):
    """The log and its older parts. Only the user can read them."""

    takes_stderr = False

    def _open(self) -> Any:
        descriptor = os.open(self.baseFilename, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
        if self.takes_stderr:
            os.dup2(descriptor, _STDERR)
        return os.fdopen(descriptor, "a", encoding="utf-8", errors="backslashreplace")

    def handleError(self, record: logging.LogRecord) -> None:
        """A full disk costs the line. Its report would come straight back here."""


class LogFile(io.TextIOBase):
    """A stream that puts the date before each line."""

    def __init__(self, path: Path) -> None:
        self.name = Path(os.path.expanduser(path))  # noqa: PTH111
        self._unfinished, self._lock = "", threading.RLock()
        try:
            if self.name.exists() and not self.name.is_file():
                raise OSError(0, "it is no plain file")
            self.name.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._files = _Files(self.name, maxBytes=_FILE_BYTES, backupCount=_OLDER_FILES)
        except OSError as error:
            raise DFlashError(
                f"The log cannot be written to {path}: {error.strerror}. Name another --log-file."
            ) from None
        self._files.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))

    def write(self, text: str) -> int:
        with self._lock:
            *lines, rest = (self._unfinished + text).split("\n")
            self._unfinished = rest.rpartition("\r")[2]  # a progress bar draws over itself
            for line in lines:
                self._files.handle(logging.makeLogRecord({"msg": line}))
        return len(text)

    @contextmanager
    def as_stderr(self) -> Iterator[None]:
        """Takes all that would go there: what Metal or C++ writes as it aborts too, and the error
        that ends the block."""
        print(f"The log is {self.name}", file=sys.stderr, flush=True)
        terminal, self._files.takes_stderr = os.dup(_STDERR), True
        os.dup2(self._files.stream.fileno(), _STDERR)  # type: ignore[union-attr]
        try:
            with redirect_stderr(self):
                yield
        except (DFlashError, GpuError) as error:
            self.write(f"dflash2: error: {error}\n")
            raise
        except Exception:
            self.write(traceback.format_exc())
            raise
        finally:
            self._files.takes_stderr = False
            os.dup2(terminal, _STDERR)
            os.close(terminal)


@contextmanager
def logged_to(log: Any, level: str) -> Iterator[None]:
    """Sends the lines of the engine and of the requests to a stream."""
    handler = logging.StreamHandler(log)
    if not isinstance(log, LogFile):
        handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%H:%M:%S"))
    logger = logging.getLogger("dflash2_mlx")
    earlier_level = logger.level
    logger.addHandler(handler)
    logger.setLevel(level)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(earlier_level)
