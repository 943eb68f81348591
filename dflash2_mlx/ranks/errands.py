"""Work for the followers that must not hold up a pass, such as that of their disks.

An order waits for its turn on the thread that runs the model. An errand goes beside the orders,
from any thread of rank 0, and each follower answers when it is done.
"""

import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from itertools import count
from typing import Any

from ..errors import RankFailure
from .link import Link

_log = logging.getLogger("dflash2_mlx")


class Errands:
    def __init__(self, link: Link, followers: int) -> None:
        # A follower's, by name. An errand's runs on the link's thread, and gives a future at once.
        self.handlers: dict[str, Callable[..., Any]] = {}
        self._link, self._followers = link, followers
        self._open: dict[int, tuple[Future[list[Any]], list[Any]]] = {}
        self._numbers, self._lock = count(), threading.Lock()
        link.on_aside = self._take
        link.on_failure.append(self._give_up)
        if link.rank:
            _log.addHandler(_ToRankZero(link))

    def start(self, name: str, *args: Any) -> Future[list[Any]]:
        """From rank 0. Gives the followers' results in no order, or the error of one."""
        result: Future[list[Any]] = Future()
        with self._lock:
            self._open[number := next(self._numbers)] = result, []
        try:
            self._link.send(["start", number, name, args], "aside")
        except RankFailure as failure:
            self._give_up(failure)
        return result

    def _take(self, rank: int, message: Any) -> None:
        match message:
            case ["start", number, name, args]:
                self.handlers[name](*args).add_done_callback(partial(self._answer, number))
            case ["done", number, answer]:
                self._note(number, answer)
            case ["failed", number, reason]:
                self._note(number, OSError(f"rank {rank}: {reason}"))
            case ["log", level, line]:
                _log.log(level, "Rank %d: %s", rank, line)

    def _answer(self, number: int, work: Future[Any]) -> None:
        error = work.exception()
        answer = ["failed", number, repr(error)] if error else ["done", number, work.result()]
        with suppress(RankFailure):
            self._link.send(answer, "aside")

    def _note(self, number: int, answer: Any) -> None:
        with self._lock:
            if number not in self._open:  # it has been given up
                return
            result, answers = self._open[number]
            answers.append(answer)
            if len(answers) < self._followers:
                return
            del self._open[number]
        if errors := [each for each in answers if isinstance(each, OSError)]:
            result.set_exception(errors[0])
        else:
            result.set_result(answers)

    def _give_up(self, failure: RankFailure) -> None:
        with self._lock:
            left, self._open = self._open, {}
        for result, _ in left.values():
            result.set_exception(failure)


class _ToRankZero(logging.Handler):
    """A follower prints nothing, so its warnings go to the server's log."""

    def __init__(self, link: Link) -> None:
        super().__init__(logging.WARNING)
        self._link = link

    def emit(self, record: logging.LogRecord) -> None:
        with suppress(RankFailure):
            self._link.send(["log", record.levelno, record.getMessage()], "aside")
