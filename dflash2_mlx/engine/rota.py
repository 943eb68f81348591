"""The engines of the loaded models: their turns on one thread, and their one memory budget."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from time import perf_counter
from typing import TYPE_CHECKING

import mlx.core as mx

from ..loading.capacity import Capacity, shared
from .live import LiveJob
from .turns import Pauses, is_short

if TYPE_CHECKING:
    from .loop import Engine

# Stopping takes no lock, so that a signal handler may ask for it. An idle rota looks this often.
_IDLE_SECONDS = 0.1
_DISK_SECONDS = 0.005  # and this often, while new prompts wait for a write to free memory


class Rota:
    """Jobs compete for time and for memory alike, whether they are one model's or several's.

    All but `arrival` and `wake` are for the thread that runs the models.
    """

    def __init__(self) -> None:
        self.arrival = threading.Condition()  # guards each engine's lists of jobs
        self.engines: list[Engine] = []  # the one that had a turn last comes first
        self._alone: dict[Engine, Capacity] = {}
        self._coming: list[Capacity] = []
        self._is_woken = False
        self._busy_at = perf_counter()

    @contextmanager
    def serving(self, engine: "Engine") -> Iterator[None]:
        self._alone[engine] = engine.capacity
        self.engines.insert(0, engine)
        self._share()
        try:
            yield
        finally:
            self.engines = [other for other in self.engines if other is not engine]
            del self._alone[engine]
            self._share()

    @contextmanager
    def setting_aside(self, capacity: Capacity) -> Iterator[None]:
        """Keeps memory free for a model that is about to load. `is_within_room` says when it is."""
        self._coming = [capacity]
        self._share()
        try:
            yield
        finally:
            self._coming = []
            self._share()

    def wake(self) -> None:
        """Ends the wait of an idle turn."""
        with self.arrival:
            self._is_woken = True
            self.arrival.notify()

    def turn(self) -> None:
        """Waits a moment for work, and runs one chunk or one cycle if there is any."""
        with self.arrival:
            seconds = _DISK_SECONDS if self.awaits_disk else _IDLE_SECONDS
            self.arrival.wait_for(self._has_work, seconds)
            self._is_woken = False
        if ready := self._let_jobs_come_and_go():
            engine, turn = self._next_turn(ready)
            del ready  # only the turn may be held through a chunk, as others can go in its pauses
            pauses = Pauses(perf_counter)
            engine.run_turn(turn, pauses, partial(self._pause, turn[0], pauses))
            engine.retire_finished()
            self._busy_at = perf_counter()
        is_idle = all(engine.is_idle for engine in self.engines)
        for engine in self.engines:
            engine.do_chores(perf_counter() - self._busy_at if is_idle else 0)

    def synchronize(self) -> None:
        """Waits for work that replies have started ahead. Its error must fail them, and would be
        lost if a load or an unload met it first."""
        if self.live:
            self.engines[0].synchronize()

    def report(self) -> None:
        """Hands over every model's new tokens, so that none wait for another model's turn."""
        for engine in self.engines:
            engine.report()

    @property
    def live(self) -> list[LiveJob]:
        return [live for engine in self.engines for live in engine.live]

    @property
    def awaits_disk(self) -> bool:
        """Whether evicted conversations, which are being written, hold more than they may."""
        return any(engine.awaits_disk for engine in self.engines)

    @property
    def is_within_room(self) -> bool:
        self.trim_caches()
        return not self.awaits_disk and (not self.live or self.fits(0))

    def ready(self) -> list[LiveJob]:
        """Once replies outgrow the memory, the oldest finishes first. And no prompt takes more of
        it while the disk is awaited."""
        if (ready := self.live) and not self.fits(0):
            firsts = (engine.live[0] for engine in self.engines if engine.live)
            ready = [min(firsts, key=lambda live: live.job.made_at)]
        return [live for live in ready if live.sequence.generated or not self.awaits_disk]

    def fits(self, needed: int) -> bool:
        """Whether that many bytes fit beside the live jobs, which give up spare points for it."""
        for live in self.live:
            while live.entry.has_spare_point and needed > self._room():
                live.entry.drop_point()
            if live.entry.ends_with_spare_point and needed > self._room():
                live.entry.points.pop()
        return needed <= self._room()

    def trim_caches(self) -> None:
        """The prefix caches get what the jobs leave, the latest model's first."""
        left = self._room()
        for engine in self.engines:
            left -= engine.shrink_cache(max(left, 0))

    def _room(self) -> int:
        claimed = sum(engine.claimed_bytes for engine in self.engines)
        return self.engines[0].capacity.room - claimed if self.engines else 0

    def _share(self) -> None:
        capacities = shared([*self._alone.values(), *self._coming])
        for engine, capacity in zip(self._alone, capacities, strict=False):
            engine.capacity = capacity

    def _has_work(self) -> bool:
        if self._is_woken:
            return True
        if self.awaits_disk:
            return bool(self.ready())
        # Jobs behind one that is being fetched are looked at when the wait times out.
        fetches = [engine.fetch for engine in self.engines if engine.fetch]
        if fetches and not self.live:
            return any(fetch.result.done() for fetch in fetches)
        return not all(engine.is_idle for engine in self.engines)

    def _let_jobs_come_and_go(self, paused: LiveJob | None = None) -> list[LiveJob]:
        """Gives the jobs that may run."""
        for engine in self.engines:
            engine.prepare_to_admit()
        for engine in sorted(self.engines, key=lambda engine: engine.waits_since):
            if not engine.admit():
                break  # later jobs wait too, or a long prompt might never start
        for engine in self.engines:
            engine.retire_finished(paused)
        self.trim_caches()
        for engine in self.engines:
            engine.separate_forks()
        return self.ready()

    def _next_turn(self, ready: list[LiveJob]) -> tuple["Engine", list[LiveJob]]:
        first = min(ready, key=lambda live: live.seconds)
        engine = next(engine for engine in self.engines if first in engine.live)
        self.engines = [engine, *(other for other in self.engines if other is not engine)]
        return engine, engine.next_turn([live for live in ready if live in engine.live])

    def _pause(self, paused: LiveJob, pauses: Pauses) -> None:
        """Between two layers of a chunk, lets new jobs in and gives short ones their turns."""
        if pauses.is_due and (ready := self._short_jobs(paused)):
            mx.synchronize()  # the chunk's layer must not share memory or errors with a turn
            while ready and pauses.is_due and not any(each.is_stopping for each in self.engines):
                started = perf_counter()
                engine, turn = self._next_turn(ready)
                engine.run_turn(turn)
                del ready, turn  # or a job that has ended would keep its memory after its eviction
                engine.synchronize()
                ready = self._short_jobs(paused)  # in their time, or the pause might never end
                pauses.add(perf_counter() - started)
        pauses.pass_up()
        self.report()

    def _short_jobs(self, paused: LiveJob) -> list[LiveJob]:
        ready = self._let_jobs_come_and_go(paused)
        return [live for live in ready if live is not paused and is_short(live)]
