"""The engine: live jobs take turns on one thread, a cycle or a prefill chunk at a time."""

import logging
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from time import perf_counter
from typing import NamedTuple

import mlx.core as mx

from ..decoding.pair import make_pair
from ..decoding.prefix import Prefix
from ..errors import DFlashError
from ..loading.load import Loaded
from ..system.awake import StayAwake
from ..system.memory import wired_limit
from ..target.caches.cache import TargetCache
from ..target.caches.options import CacheOptions
from ..target.parts import find_parts
from .capacity import Capacity
from .job import Busy, Failed, Job, Started, Stopping
from .live import LiveJob
from .prefix_cache import Found, PrefixCache

_log = logging.getLogger("dflash2_mlx")
# `stop` takes no lock, so that a signal handler may call it. An idle engine looks this often.
_IDLE_SECONDS = 0.1


class Status(NamedTuple):
    live: int
    waiting: int
    cache_bytes: int
    active_bytes: int


class Engine:
    def __init__(
        self,
        loaded: Loaded,
        cache_options: CacheOptions,
        capacity: Capacity,
        max_live: int,
        max_waiting: int,
    ) -> None:
        model = loaded.model
        pair = None if loaded.drafter is None else make_pair(model, loaded.drafter)
        self.vocab_size = find_parts(model).vocab_size
        self.is_running = False
        self._loaded, self._capacity = loaded, capacity
        self._max_live, self.max_jobs = max_live, max_live + max_waiting
        self._cache = PrefixCache(lambda: Prefix(model, TargetCache(model, cache_options), pair))
        self._cache_bytes = 0
        self._arrival = threading.Condition()  # guards the two lists
        self._waiting: list[Job] = []
        self._live: list[LiveJob] = []
        self._stopping = False

    def submit(self, jobs: list[Job]) -> None:
        """From any thread. All are queued, or none."""
        with self._arrival:
            if self._stopping:
                raise Stopping
            known = self._waiting + [live.job for live in self._live if not live.is_done]
            if sum(not job.cancelled for job in known) + len(jobs) > self.max_jobs:
                raise Busy
            self._waiting += jobs
            self._arrival.notify()

    def status(self) -> Status:
        waiting = sum(not job.cancelled for job in self._waiting)
        return Status(len(self._live), waiting, self._cache_bytes, mx.get_active_memory())

    def stop(self) -> None:
        self._stopping = True

    def run(self) -> None:
        """Until `stop`. No other thread may run the model meanwhile."""
        self.is_running = True
        try:
            with (
                wired_limit(self._loaded.model, self._loaded.drafter),
                closing(StayAwake()) as awake,
            ):
                while not self._stopping:
                    self._await_work()
                    self._admit()
                    if self._live:
                        awake.renew()
                        self._take_turn()
        finally:
            self._abandon_jobs()

    def _await_work(self) -> None:
        with self._arrival:
            self._arrival.wait_for(lambda: self._waiting or self._live, _IDLE_SECONDS)
            self._waiting = [job for job in self._waiting if not job.cancelled]

    def _admit(self) -> None:
        for job in list(self._waiting):
            needed = self._capacity.bytes_for(len(job.prompt), len(job.save_points) or 1)
            if len(self._live) == self._max_live or (self._live and not self._fits(needed)):
                return  # later jobs wait too, or a long prompt might never start
            found = self._cache.find(job.prompt, [live.entry for live in self._live])
            if not any(live.will_save_for(job.prompt, found.length) for live in self._live):
                self._start(job, found)

    def _start(self, job: Job, found: Found) -> None:
        seconds, started = min((live.seconds for live in self._live), default=0.0), []
        with _failure_reported(job):
            started = [LiveJob(job, self._cache.take(found), found.fork, seconds)]
            job.listener(Started(found.length))
        with self._arrival:
            self._waiting.remove(job)
            self._live += started

    def _take_turn(self) -> None:
        """Whichever job has had the least time goes next: a chunk takes far longer than a cycle."""
        fits = self._fits(0)  # once replies outgrow the memory, the oldest finishes first
        live = min(self._live, key=lambda live: (not live.is_done, live.seconds * fits))
        job, started, done = live.job, perf_counter(), True
        self._trim_cache()
        with _failure_reported(job):  # then its caches may be halfway, and are dropped
            if not job.cancelled and (block := live.advance(alone=len(self._live) == 1)):
                job.listener(block)
            if done := live.is_done:
                self._cache.give_back(live.entry)
        live.seconds += perf_counter() - started
        if done:
            with self._arrival:
                self._live.remove(live)
            self._trim_cache()
            mx.clear_cache()

    def _room(self) -> int:
        sizes = ((len(live.sequence.tokens), live.points) for live in self._live)
        return self._capacity.room - sum(self._capacity.bytes_for(*size) for size in sizes)

    def _fits(self, needed: int) -> bool:
        """Beside the live jobs, which give up their spare points for it."""
        for live in self._live:
            while live.entry.has_spare_point and needed > self._room():
                live.entry.drop_point()
        return needed <= self._room()

    def _trim_cache(self) -> None:
        self._cache_bytes = self._cache.shrink(min(self._capacity.cache_bytes, self._room()))

    def _abandon_jobs(self) -> None:
        with self._arrival:
            self.is_running, self._stopping = False, True
            jobs = self._waiting + [live.job for live in self._live]
            self._waiting, self._live = [], []
        for job in jobs:
            _fail(job, Stopping())
        mx.synchronize()


@contextmanager
def _failure_reported(job: Job) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not isinstance(error, DFlashError):
            _log.exception("A request failed inside the engine.")
        _fail(job, error.with_traceback(None))  # the frames would keep its caches alive


def _fail(job: Job, error: Exception) -> None:
    if not job.cancelled:
        job.cancel()
        with suppress(Exception):  # the listener itself may be what failed
            job.listener(Failed(error))
