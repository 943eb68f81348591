"""Keeping a Mac from idle sleep while there is work."""

import os
import shutil
import subprocess
import time
from contextlib import suppress

# Each assertion runs out by itself, so an idle or killed server holds none for long.
_LASTS, _RENEWED_AFTER = 120, 30


class StayAwake:
    def __init__(self) -> None:
        self._program = shutil.which("caffeinate")
        self._process: subprocess.Popen[bytes] | None = None
        self._renewed = 0.0

    def renew(self) -> None:
        """Keeps the machine awake a while longer. It is cheap enough to call at every step."""
        if not self._program or time.monotonic() - self._renewed < _RENEWED_AFTER:
            return
        self._renewed = time.monotonic()
        command = [self._program, "-i", "-t", str(_LASTS), "-w", str(os.getpid())]
        with suppress(OSError):  # a reply matters more than the assertion
            # With close_fds, Python would fork this large process instead of spawning.
            process = subprocess.Popen(command, stdin=subprocess.DEVNULL, close_fds=False)
            self.close()
            self._process = process

    def close(self) -> None:
        if self._process:
            self._process.terminate()
            self._process.wait()
            self._process = None
