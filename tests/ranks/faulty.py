"""`dflash2` with a fault in one rank's load or third pass of a kind, and with shorter limits.

`FAULT` is such as "1 read kill". `LIMIT`, if it is set, is the seconds of a silence and of a stall.
"""

import os
import signal
import sys
import time
from itertools import count

from dflash2_mlx.cli.main import main
from dflash2_mlx.ranks import link, opening
from dflash2_mlx.ranks.rank import this_rank
from dflash2_mlx.target.target import Target

ACTIONS = {
    "kill": lambda: signal.raise_signal(signal.SIGKILL),
    "stop": lambda: signal.raise_signal(signal.SIGSTOP),
    "hang": lambda: time.sleep(3600),  # as a GPU that never ends: other threads still run
    "raise": lambda: 1 / 0,
    "dawdle": lambda: time.sleep(link.STALL_SECONDS / 2),
}


def plant_in_load(action):
    original = opening.read_share

    def faulty(model):
        print("Fault", file=sys.__stdout__, flush=True)
        for _ in model.layers:
            action()
        original(model)

    opening.read_share = faulty


def plant(method, action):
    original, calls = getattr(Target, method), count(1)

    def faulty(target, *args, **options):
        if target in this_rank().targets.values() and next(calls) == 3:
            print("Fault", file=sys.__stdout__, flush=True)
            if method == "read":  # after each layer
                return original(target, *args[:-1], lambda: (action(), args[-1]()))
            action()
        return original(target, *args, **options)

    setattr(Target, method, faulty)


if __name__ == "__main__":
    if limit := os.environ.get("LIMIT"):
        link.BEAT_SECONDS = 0.2
        link.SILENT_SECONDS = link.STALL_SECONDS = float(limit)
    rank, method, action = os.environ["FAULT"].split()
    if rank == os.environ["MLX_RANK"]:
        plant_in_load(ACTIONS[action]) if method == "load" else plant(method, ACTIONS[action])
    sys.exit(main())
