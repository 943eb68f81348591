"""What `mlx.launch` tells a process through its environment. Nothing here imports MLX."""

import json
import os
from pathlib import Path
from typing import Literal, NamedTuple

from ..errors import DFlashError

# In a Thunderbolt ring of three or more, a Mac reaches only its neighbours' addresses.
ADDRESS_VARIABLE = "DFLASH2_RANK0_ADDRESS"


class Place(NamedTuple):
    """This process's place in a group."""

    rank: int
    size: int
    backend: Literal["ring", "jaccl"]
    address: str  # at which the others reach rank 0


def launched() -> Place | None:
    """None for a process that is on its own."""
    environment = os.environ
    if "MLX_RANK" not in environment:
        return None
    backend: Literal["ring", "jaccl"]
    try:
        if "MLX_IBV_DEVICES" in environment:
            backend, hosts = "jaccl", _hosts("MLX_IBV_DEVICES")
            first = environment["MLX_JACCL_COORDINATOR"]
        elif "MLX_HOSTFILE" in environment and (hosts := _hosts("MLX_HOSTFILE")):
            backend, first = "ring", hosts[0][0]
        else:
            return None
        address = environment.get(ADDRESS_VARIABLE) or first.rpartition(":")[0]
        rank = range(len(hosts)).index(int(environment["MLX_RANK"]))
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise DFlashError(
            f"MLX_RANK is set, but the variables beside it describe no group ({error}). "
            "Start the ranks with mlx.launch, or unset it."
        ) from None
    return Place(rank, len(hosts), backend, address) if len(hosts) > 1 else None


def _hosts(variable: str) -> list[list[str]]:
    # For a ring of one host, the launcher writes an empty line.
    return json.loads(Path(os.environ[variable]).read_text("utf-8").strip() or "[]")
