"""The coding agents that `dflash2 launch` runs: their settings, and their processes."""
