"""`dflash2 serve`: the port and the signals. Importing MLX takes seconds, and comes after both."""

from argparse import Namespace

from ..server.http.listening import listen
from .shutdown import signals_handled


def run(args: Namespace) -> None:
    with listen(args.host, args.port) as listener, signals_handled() as shutdown:
        from .serving import load_and_serve

        load_and_serve(args, listener, shutdown)
