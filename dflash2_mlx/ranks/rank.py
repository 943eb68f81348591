"""This process as one rank of a group: rank 0 gives orders, and the others follow them.

An order is a function that every rank runs, with the same plain arguments and in the same sequence.
Only its name and those arguments are sent, and a follower runs none but those marked `@order`.
"""

import atexit
import os
import signal
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, redirect_stderr, redirect_stdout, suppress
from functools import cache
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import mlx.core as mx
import mlx.nn as nn

from ..config import ModelConfig
from ..errors import DFlashError, RankFailure
from ..system.gpu_errors import as_gpu_error
from ..system.interrupts import uninterrupted
from ..system.memory import wired_limit
from ..target.target import Target
from .errands import Errands
from .joining import join
from .launcher import Place, launched
from .link import Link, State

Result = TypeVar("Result")
Order = TypeVar("Order", bound=Callable[..., Any])

_orders: dict[str, Callable[..., Any]] = {}


def order(function: Order) -> Order:
    """Lets rank 0 call `function(rank, *args)` on all ranks. Followers must have imported it."""
    _orders[_name_of(function)] = function
    return function


@cache
def this_rank() -> "Rank":
    """The first call joins the group that the launcher has described."""
    place = launched()
    assert place is not None
    return Rank(place)


def joined_rank() -> "Rank | None":
    return this_rank() if this_rank.cache_info().currsize else None


def rank_sharing(model: nn.Module) -> "Rank | None":
    """This rank, if `model` is its share. A launched script may hold whole models too."""
    rank = joined_rank()
    return rank if rank and rank.has_model and rank.model is model else None


class Rank:
    model: nn.Module  # its share, once all ranks have opened the model

    def __init__(self, place: Place) -> None:
        self.place, self.number = place, place.rank
        self.group, connections = join(place)
        self.link = Link(self.number, connections)
        self.errands = Errands(self.link, place.size - 1)
        self.config: ModelConfig | None = None  # a command's, from this rank's flags and file
        self.has_loaded = False  # whether a script has called `load`, even in vain
        self.targets: dict[int, Target] = {}
        # Keys of targets, each with a handle that it has freed, or with None if it is gone itself.
        # They go with the next order, as a finalizer may run on any thread and inside any lock.
        self.freed: deque[tuple[int, int | None]] = deque()
        self._lock = threading.RLock()
        self._is_torn = self._has_left = False
        if not self.number:
            atexit.register(lambda: self.leave(int(hasattr(sys, "last_value"))))

    @property
    def has_model(self) -> bool:
        return hasattr(self, "model")

    # For rank 0.

    def tell(self, function: Callable[..., Result], *args: Any, **own: Any) -> Result:
        """Gives an order, and rank 0's result without waiting for the others. Only rank 0 gets the
        arguments `own`. An exception on any rank ends them all."""
        with self._ordering("pass"):
            self._send(function, args, "pass", is_asked=False)
            return function(self, *args, **own)

    def ask(self, function: Callable[..., Any], *args: Any, is_slow: bool = False) -> list[Any]:
        """As `tell`, but gives each rank's result, which must be plain data. Unless it `is_slow`,
        taking long is a stall."""
        state: State = "slow" if is_slow else "pass"
        with self._ordering(state):
            self._send(function, args, state, is_asked=True)
            return [function(self, *args), *self.link.receive()]

    def go_on(self) -> None:
        """Inside an order, ends the `follow` that it has made the followers call."""
        with self.link.doing("pass"):
            self.link.send(None)

    def leave(self, code: int) -> None:
        """Ends the followers with this exit code. If a collective may be left waiting, it ends this
        process too, as Python's own exit would wait for that."""
        if self._has_left:
            return
        if self.has_model and not self._is_torn:
            with suppress(RankFailure):
                self.ask(_finish)
        self._has_left = True
        if not self.link.failure:
            self.link.dismiss(code)
        if self.link.failure or self._is_torn:
            with suppress(OSError):
                sys.stdout.flush()
            self.link.await_end() if self.link.failure else os._exit(code)

    @contextmanager
    def watched(self, state: State = "pass") -> Iterator[None]:
        """Work in which an error ends all ranks, as they may no longer be in step."""
        try:
            with self.link.doing(state):
                yield
        except RankFailure:
            raise
        except Exception as error:
            self.link.fail_unless_explained(self._described(error))

    @contextmanager
    def _ordering(self, state: State) -> Iterator[None]:
        holding_ctrl_c = uninterrupted() if state == "pass" else nullcontext()
        with self._lock, holding_ctrl_c, self.watched(state):
            if self._is_torn or self._has_left:
                raise DFlashError("it has been interrupted, or has dismissed the others")
            try:
                yield
            except (KeyboardInterrupt, SystemExit):
                self._is_torn = True
                raise

    def _send(self, function: Callable[..., Any], args: Any, state: State, is_asked: bool) -> None:
        freed = [self.freed.popleft() for _ in range(len(self.freed))]
        self.link.send([_name_of(function), args, state, is_asked, freed])

    # For the followers.

    @contextmanager
    def following(self) -> Iterator[None]:
        """A follower's whole life, in which it prints nothing but an error of its own."""
        if threading.current_thread() is threading.main_thread():
            # A terminal sends these to all ranks. Rank 0 needs the others to save its prompts.
            signal.signal(signal.SIGINT, signal.SIG_IGN)
            signal.signal(signal.SIGHUP, signal.SIG_IGN)
        with (
            suppress(RankFailure),
            Path(os.devnull).open("w") as nowhere,
            redirect_stdout(nowhere),
            redirect_stderr(nowhere),
            self.watched("idle"),
        ):
            yield
        self.link.await_end()

    def follow_to_the_end(self) -> NoReturn:
        with wired_limit():
            while True:
                self.follow()

    def follow(self) -> None:
        """Obeys until rank 0 says to go on."""
        while message := self.link.receive()[0]:
            name, args, state, is_asked, freed = message
            for key, handle in freed:
                if handle is None:
                    del self.targets[key]
                else:
                    self.targets[key].free(handle)
            with self.link.doing(state):
                if is_asked:
                    self.link.send(_orders[name](self, *args))
                else:
                    _orders[name](self, *args)

    def _described(self, error: Exception) -> str:
        explained = error if isinstance(error, DFlashError) else as_gpu_error(error)
        return f"Rank {self.number} failed: {explained or f'{type(error).__name__}: {error}'}"


def _name_of(function: Callable[..., Any]) -> str:
    return f"{function.__module__}.{function.__qualname__}"


@order
def _finish(_: Rank) -> None:
    mx.synchronize()  # a step may have been started ahead
