"""The `dflash2` command: argument parsing and printing."""
