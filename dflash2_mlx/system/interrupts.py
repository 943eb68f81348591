"""Handling signals for a while, as to hold Ctrl-C back from work that must not stop halfway."""

import signal
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any


@contextmanager
def handling(handlers: Mapping[signal.Signals, Callable[..., Any]]) -> Iterator[None]:
    previous = {number: signal.signal(number, handler) for number, handler in handlers.items()}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def interrupted_when_terminated() -> AbstractContextManager[None]:
    """Inside, SIGTERM and SIGHUP unwind as Ctrl-C does, so that unfinished files are removed."""
    return handling(dict.fromkeys([signal.SIGTERM, signal.SIGHUP], signal.default_int_handler))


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
