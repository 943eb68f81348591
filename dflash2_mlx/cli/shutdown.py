"""How signals end `dflash2 serve`, while it loads and while it serves."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class _Interrupt(KeyboardInterrupt):
    """After a plain one inside `exec`, even if caught, Python would end itself with SIGINT."""


class Shutdown:
    """The first signal interrupts loading, or calls `action`. A second one kills the process."""

    def __init__(self) -> None:
        self.is_asked = False
        self.action: Callable[[], None] | None = None

    def __call__(self, *_: object) -> None:
        self.is_asked = True
        for number in _SIGNALS:
            signal.signal(number, signal.SIG_DFL)
        if self.action is None:
            raise _Interrupt
        self.action()


@contextmanager
def signals_handled() -> Iterator[Shutdown]:
    shutdown = Shutdown()
    numbers = _SIGNALS if threading.current_thread() is threading.main_thread() else ()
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
