"""A served model from `serve`'s flags, with no socket and no running engine."""

import sys
from functools import partial

from dflash2_mlx.cli.flags import server_config
from dflash2_mlx.cli.parser import parse
from dflash2_mlx.engine.rota import Rota
from dflash2_mlx.server.assembly import open_served


def config_from(*flags):
    return server_config(parse(["serve", *map(str, flags)]))


def served_with(*flags):
    ((name, config),) = config_from(*flags).models.items()
    return open_served(config, partial(print, file=sys.stderr), True).load(name, Rota())
