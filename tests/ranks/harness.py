"""Real ranks on loopback, with the ring backend and the environment that `mlx.launch` gives."""

import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tests.server.process import wait_until

ROOT = Path(__file__).parents[2]
DFLASH2 = [sys.executable, "-m", "dflash2_mlx"]
PATIENCE = 240


def free_ports(count):
    with ExitStack() as stack:
        held = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in held]


class Ranks:
    def __init__(self, processes, folder):
        self.processes, self.folder = processes, folder

    def out(self, rank=0):
        return (self.folder / f"{rank}.out").read_text()

    def err(self, rank=0):
        return (self.folder / f"{rank}.err").read_text()

    @property
    def logs(self):
        ranks = range(len(self.processes))
        return "\n".join(f"--- rank {rank}\n{self.out(rank)}{self.err(rank)}" for rank in ranks)

    def printed(self, pattern, rank=0):
        """Waits for the rank to print a match, on either stream."""

        def found():
            has_ended = self.processes[rank].poll() is not None
            match = re.search(pattern, self.out(rank) + self.err(rank))
            assert match or not has_ended, self.logs
            return match

        return wait_until(found, PATIENCE)

    def codes(self, seconds=PATIENCE, but=None):
        """Waits for all ranks to exit, but for one that has been stopped."""
        deadline = time.monotonic() + seconds
        waited = [each for rank, each in enumerate(self.processes) if rank != but]
        try:
            return [each.wait(deadline - time.monotonic()) for each in waited]
        except subprocess.TimeoutExpired:
            raise AssertionError(f"a rank is still running\n{self.logs}") from None

    def succeed(self):
        """Gives what rank 0 has written to stdout."""
        assert not any(self.codes()), self.logs
        return self.out()


@contextmanager
def ranks_running(count, *command, own=lambda rank: (), env=None, homes=None):
    """Starts `command` for each rank, with the arguments `own(rank)` after it, and kills what is
    left at the end. Each rank has a cache folder of its own, in `homes` if that is given."""
    with tempfile.TemporaryDirectory() as name, ExitStack() as stack:
        folder, processes = Path(name), []
        hosts = folder / "hosts.json"
        hosts.write_text(json.dumps([[f"127.0.0.1:{port}"] for port in free_ports(count)]))
        for rank in range(count):
            variables = {
                "MLX_RANK": str(rank),
                "MLX_HOSTFILE": str(hosts),
                "DFLASH2_CACHE_DIR": str(Path(homes or folder, f"rank-{rank}")),
                "TMPDIR": tempfile.mkdtemp(dir=folder),  # where a CPU's MLX compiles
            }
            process = subprocess.Popen(
                [*map(str, [*command, *own(rank)])],
                stdin=subprocess.PIPE,
                stdout=stack.enter_context((folder / f"{rank}.out").open("w")),
                stderr=stack.enter_context((folder / f"{rank}.err").open("w")),
                env=os.environ | variables | (env or {}),
                cwd=ROOT,
            )
            stack.enter_context(process)
            stack.callback(process.kill)
            processes.append(process)
        yield Ranks(processes, folder)


def script(module):
    """The command that runs a module of the tests, such as `tests.ranks.replies`."""
    return [sys.executable, "-m", module]
