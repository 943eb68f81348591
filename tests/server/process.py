"""A real `dflash2 serve` process on a free port."""

import re
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import httpx

_PATIENCE = 120


def wait_until(condition, seconds=_PATIENCE):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)
    return result


class ServerProcess:
    def __init__(self, process, log_path):
        self.process, self._log_path = process, log_path
        self.url = self.logged(r"Listening on (http://\S+:\d+)")[1]

    @property
    def log(self):
        return self._log_path.read_text()

    def logged(self, pattern):
        def found():
            has_ended = self.process.poll() is not None
            match = re.search(pattern, self.log)
            assert match or not has_ended, self.log
            return match

        return wait_until(found)

    def wait_for_health(self):
        self.logged("Serving ")
        wait_until(lambda: httpx.get(f"{self.url}/health", trust_env=False).is_success)


@contextmanager
def server_process(*flags, ready=True, env=None):
    command = [sys.executable, "-m", "dflash2_mlx", "serve", "--port", "0", *map(str, flags)]
    with tempfile.NamedTemporaryFile() as log:
        process = subprocess.Popen(command, stdout=log, stderr=log, env=env)
        try:
            server = ServerProcess(process, Path(log.name))
            if ready:
                server.wait_for_health()
            yield server
        finally:
            process.kill()
            process.wait()


@contextmanager
def serving(*flags):
    """Gives the URL without `/v1`, once /health answers."""
    with server_process(*flags) as server:
        yield server.url
