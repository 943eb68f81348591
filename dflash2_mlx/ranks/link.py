"""One rank's connections, and the threads that end it when any rank dies, stalls or fails.

A wait for a collective cannot be interrupted, and holds off signal handlers. So these threads end
the process with `os._exit`, whatever the thread that runs the model is doing.
"""

import os
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from queue import SimpleQueue
from typing import Any, Literal, NamedTuple, NoReturn

from ..errors import RankFailure
from ..system.awake import StayAwake
from .wire import Wire, encoded

BEAT_SECONDS = 2.0
SILENT_SECONDS = 30.0  # without a beat from a rank
STALL_SECONDS = 45.0  # without a step on any rank, while one is in a pass
GRACE_SECONDS = 3.0  # for a server to send its errors

# A "pass" must take a step within `STALL_SECONDS`. "slow" work, such as the probe, takes any time.
State = Literal["idle", "pass", "slow"]


class Beat(NamedTuple):
    steps: int = 0
    state: State = "idle"
    cpu_seconds: float = 0


class Link:
    def __init__(self, rank: int, connections: dict[int, socket.socket]) -> None:
        self.rank = rank
        self.failure: str | None = None
        # Each is called once, on any thread. The process ends `GRACE_SECONDS` later at most.
        self.on_failure: list[Callable[[RankFailure], None]] = []
        # Gets each "aside" at once, and its sender, on the thread that reads it.
        self.on_aside: Callable[[int, Any], None] = lambda *_: None
        # Followers wait longer, so that rank 0 can tell them who is to blame.
        patience = SILENT_SECONDS * (4 / 3 if rank else 1)
        self._wires = {other: Wire(each, patience) for other, each in connections.items()}
        self._inboxes: dict[int, SimpleQueue[Any]] = {other: SimpleQueue() for other in connections}
        self._beats = dict.fromkeys(connections, Beat())
        self._steps = 0
        self._states: list[State] = ["idle"]
        self._failing, self._has_failed = threading.Lock(), threading.Event()
        self._gone: set[int] = set()  # those that have ended as they were told to
        self._readers = [_started(self._read, other) for other in connections]
        _started(self._beat)

    def send(self, body: Any, kind: Literal["message", "aside"] = "message") -> None:
        """From rank 0 to all followers, or from a follower to rank 0."""
        self.check()
        data = encoded([kind, body])
        for other, wire in self._wires.items():
            try:
                wire.send(data)
            except OSError as error:
                self.fail_unless_explained(_lost(other, error))

    def receive(self) -> list[Any]:
        """The next message of each rank that this one is connected to. It waits without CPU."""
        self.check()
        with self.doing("idle"):
            bodies = [inbox.get() for inbox in self._inboxes.values()]
        self.check()
        return bodies

    @contextmanager
    def doing(self, state: State) -> Iterator[None]:
        """Tells the watch what this rank is at. Entering and leaving are steps."""
        self._steps += 1
        self._states.append(state)
        try:
            yield
        finally:
            self._states.pop()
            self._steps += 1

    def check(self) -> None:
        if self.failure:
            raise RankFailure(self.failure)

    def fail_unless_explained(self, reason: str) -> NoReturn:
        """For an error that may only be the echo of another rank's end, whose cause comes first."""
        self._has_failed.wait(GRACE_SECONDS / 3)
        self.fail(reason)
        raise RankFailure(self.failure)

    def fail(self, reason: str, is_news: bool = True) -> None:
        """Ends all ranks. Only the first reason counts, and rank 0 prints it unless it is gone."""
        with self._failing:
            if self.failure:
                return
            self.failure = reason
            threading.Timer(GRACE_SECONDS, os._exit, [1]).start()
            if is_news:
                with suppress(OSError):  # a follower's `sys.stderr` leads nowhere
                    stderr = sys.__stderr__ if self.rank else sys.stderr
                    print(f"dflash2: error: {reason}", file=stderr, flush=True)
        for other in self._wires:  # a stopped rank must not keep this from the rest
            _started(self._try_to_send, other, ["failed", reason])
        for tell in self.on_failure:
            tell(RankFailure(reason))
        self._has_failed.set()
        for inbox in self._inboxes.values():
            inbox.put(None)

    def await_end(self) -> NoReturn:
        """After a failure, lets this rank's last words reach the others, who then hang up."""
        for reader in self._readers:
            reader.join()
        os._exit(1)

    def dismiss(self, code: int) -> None:
        """From rank 0: ends the followers at once with this exit code, and waits for that."""
        self._gone = set(self._wires)
        for other in self._wires:
            self._try_to_send(other, ["end", code])
        for reader in self._readers:
            reader.join(GRACE_SECONDS)

    def _read(self, other: int) -> None:
        try:
            while True:
                match self._wires[other].receive():
                    case ["message", body]:
                        self._inboxes[other].put(body)
                    case ["aside", body]:
                        self.on_aside(other, body)
                    case ["beat", beat]:
                        self._beats[other] = Beat(*beat)
                    case ["failed", str(reason)]:
                        self.fail(reason, is_news=not self.rank)
                        break
                    case ["end", int(code)] if self.rank:
                        os._exit(code)
                    case _:
                        raise ValueError("it sent a message of an unknown kind")
        except Exception as error:
            if other not in self._gone:
                self.fail(_lost(other, error))
        if self.rank:
            os._exit(1)

    def _beat(self) -> None:
        since, still, awake = self._beats, 0.0, StayAwake()
        while True:
            awake.renew()  # even when idle, as one Mac that slept would end all ranks
            own = Beat(self._steps, self._states[-1], time.process_time())
            for other in self._wires:
                self._try_to_send(other, ["beat", own])
            now = {self.rank: own} | self._beats
            states = {beat.state for beat in now.values()}
            has_moved = any(r not in since or now[r].steps != since[r].steps for r in now)
            if has_moved or "slow" in states or "pass" not in states:
                since, still = now, 0.0
            elif still >= STALL_SECONDS and not self.rank:
                self.fail(
                    f"Rank {_stalled(since, now)} has stalled: its pass has not moved for "
                    f"{STALL_SECONDS:g} seconds. Check that Mac's GPU and memory."
                )
            time.sleep(BEAT_SECONDS)
            still += BEAT_SECONDS

    def _try_to_send(self, other: int, message: Any) -> None:
        with suppress(OSError):  # its reader notices too
            self._wires[other].send(encoded(message))


def _stalled(then: dict[int, Beat], now: dict[int, Beat]) -> int:
    """Those that wait for it in a collective spin, so it is the one that has used the least CPU."""
    in_pass = (rank for rank, beat in now.items() if beat.state == "pass")
    return min(in_pass, key=lambda rank: now[rank].cpu_seconds - then[rank].cpu_seconds)


def _lost(rank: int, error: Exception) -> str:
    if isinstance(error, TimeoutError):
        return f"Rank {rank} has stopped answering. Check that its Mac is awake and connected."
    return f"Rank {rank} is gone: {error}. See what it has printed, and start all ranks again."


def _started(work: Callable[..., object], *args: Any) -> threading.Thread:
    (thread := threading.Thread(target=work, args=args, daemon=True)).start()
    return thread
