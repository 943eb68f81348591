"""Tools built on the engine. Installed as `dflash2_mlx.tools`."""
