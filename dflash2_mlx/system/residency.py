"""Keeping the weights pinned while a Mac's GPU is idle. This must not import MLX."""

import os

_VARIABLE = "MLX_METAL_RESIDENCY_REFRESH_INTERVAL_MS"
# macOS unpins wired memory after about two idle seconds, and the next pass waits to pin it again.
_INTERVAL_MS = 1000


def keep_weights_resident() -> None:
    """Has MLX renew its pins, unless the user has set an interval.

    Call it before MLX is imported: MLX reads the variable once, when it makes the device.
    """
    if _VARIABLE not in os.environ:
        # MLX sees this, but `os.environ` does not, so `dflash2 launch` keeps it from the agent.
        os.putenv(_VARIABLE, str(_INTERVAL_MS))
