"""Holding Ctrl-C back from work that must not stop halfway."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def on_interrupt(action: Callable[[], None]) -> Iterator[None]:
    """Inside, Ctrl-C calls `action` and raises nothing. Other threads never get it anyway."""
    previous = signal.getsignal(signal.SIGINT)
    if not callable(previous) or threading.current_thread() is not threading.main_thread():
        yield
        return
    signal.signal(signal.SIGINT, lambda *_: action())
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Holds Ctrl-C back until the block ends."""
    pending: list[bool] = []
    with on_interrupt(lambda: pending.append(True)):
        yield
    if pending:
        signal.raise_signal(signal.SIGINT)
