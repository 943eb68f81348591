"""`dflash2 serve`: the port and the signals. Importing MLX takes seconds, and comes after both."""

import signal
import sys
import threading
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from ..server.http.listening import listen
from .flags import check_settings, server_config
from .logs import logged_to

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def run(args: Namespace) -> None:
    config = server_config(args)
    with listen(config.socket.host, config.socket.port) as listener, signals_handled() as shutdown:
        from ..server.assembly import loaded_server
        from .printing import note, note_small_pair

        check_settings(args)
        note_small_pair(args, config.default)
        with (
            logged_to(sys.stderr, config.socket.log_level),
            loaded_server(config, listener, partial(note, args)) as pool,
        ):
            shutdown.action = pool.stop
            if not shutdown.is_asked:  # a library may have swallowed the interrupt
                pool.run()


class _Interrupt(KeyboardInterrupt):
    """Stops the loading.

    After a plain one inside `exec`, even if caught, Python would end itself with SIGINT.
    """


class Shutdown:
    """The first signal interrupts loading, or calls `action`. A second one kills the process,
    unless it is SIGHUP: a terminal that closes sends that, and so does its shell."""

    def __init__(self) -> None:
        self.is_asked = False
        self.action: Callable[[], None] | None = None

    def __call__(self, *_: object) -> None:
        self.is_asked = True
        for number in _SIGNALS:
            signal.signal(number, signal.SIG_IGN if number == signal.SIGHUP else signal.SIG_DFL)
        if self.action is None:
            raise _Interrupt
        self.action()


@contextmanager
def signals_handled() -> Iterator[Shutdown]:
    shutdown = Shutdown()
    numbers = set(_SIGNALS) if threading.current_thread() is threading.main_thread() else set()
    if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:  # as under `nohup`
        numbers.discard(signal.SIGHUP)
    previous = {number: signal.signal(number, shutdown) for number in numbers}
    try:
        yield shutdown
    except BaseException:
        # An interrupted import or download can turn the interrupt into any other error.
        if not shutdown.is_asked or shutdown.action:
            raise
    finally:
        if not shutdown.is_asked:
            for number, handler in previous.items():
                signal.signal(number, handler)
