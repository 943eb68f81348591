"""The engine: one thread, on which a cycle of all replies and the prompts' chunks take turns."""

import logging
import threading
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from time import perf_counter
from typing import NamedTuple

import mlx.core as mx

from ..decoding.decoder import Decoder
from ..errors import DFlashError
from ..loading.capacity import Capacity
from ..system.awake import StayAwake
from ..system.gpu_errors import GpuError, as_gpu_error
from ..system.memory import trim_buffer_cache, wired_limit
from ..target.options import CacheOptions
from ..target.size import frugal_chunk
from ..tuning.learner import Learner, Learning
from .disk.archive import Archive, Fetch
from .entry import Entry
from .job import Busy, Failed, Job, Started, Stopping
from .live import LiveJob
from .prefix_cache import Found, PrefixCache
from .recovery import going_back_on_gpu_error, let_failed_work_end
from .turns import SMALL_CHUNK, Pauses, is_short, is_worth_waiting_for, next_turn, starting_seconds

_log = logging.getLogger("dflash2_mlx")
# `stop` takes no lock, so that a signal handler may call it. An idle engine looks this often.
_IDLE_SECONDS = 0.1
_DISK_SECONDS = 0.005  # and this often, while new prompts wait for a write to free memory
_SHARED_CHUNK = 512  # the most tokens of a prompt in one pass while other jobs are live

# An agent's next request often follows a reply at once, and should not wait for a step of learning.
_LEARN_AFTER_SECONDS = 1.0


class Status(NamedTuple):
    live: int
    waiting: int
    cache_bytes: int
    active_bytes: int
    spare_bytes: int  # freed buffers that MLX keeps to use again
    peak_bytes: int  # the most that was active since the engine started
    budget_bytes: int
    learning: Learning | None = None


class Engine:
    def __init__(
        self,
        decoder: Decoder,
        cache_options: CacheOptions,
        capacity: Capacity,
        max_live: int,
        max_waiting: int,
        max_cached: int | None = None,
        archive: Archive | None = None,
        learner: Learner | None = None,
    ) -> None:
        self.vocab_size = decoder.target.parts.vocab_size
        self.has_drafter = decoder.proposer is not None
        self.is_running = False
        self._decoder, self._capacity = decoder, capacity
        self._max_live, self.max_jobs = max_live, max_live + max_waiting
        self._cache = PrefixCache(lambda: decoder.new_prefix(cache_options), max_cached, archive)
        self._archive, self._learner = archive, learner
        self._busy_at = perf_counter()
        self._fetch: Fetch | None = None  # its job has been admitted, but is listed as waiting
        self._awaiting_room: list[Job] = []  # the next one, while evictions for it are written
        self._cache_bytes = 0
        self._arrival = threading.Condition()  # guards the two lists
        self._waiting: list[Job] = []
        self._live: list[LiveJob] = []
        self._paused: list[Job] = []  # the one whose chunk is under way while others have turns
        self._stopping = False

    def submit(self, jobs: list[Job]) -> None:
        """Queues all of the jobs, or none. Any thread may call it."""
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
        active, budget = mx.get_active_memory(), self._capacity.total_bytes
        memory = active, mx.get_cache_memory(), max(mx.get_peak_memory(), active), budget
        learning = self._learner.status if self._learner else None
        return Status(len(self._live), waiting, self._cache_bytes, *memory, learning)

    def stop(self) -> None:
        self._stopping = True

    def run(self) -> None:
        """Serves jobs until `stop`. No other thread may run the model meanwhile."""
        mx.reset_peak_memory()
        self.is_running = True
        try:
            with (
                wired_limit(self._decoder.model, self._decoder.drafter),
                closing(StayAwake()) as awake,
            ):
                while not self._stopping:
                    self._await_work()
                    self._cache.drop_deleted()
                    self._admit()
                    if self._live:
                        awake.renew()
                        self._take_turn()
                        self._busy_at = perf_counter()
                    else:
                        self._trim_cache()
                        self._learn_if_idle()
                    if self._archive:
                        with self._failure_reported([]):
                            self._archive.do_what_is_due()
        finally:
            interrupted = self._abandon_jobs()
        self._save_for_the_next_start(interrupted)

    def _await_work(self) -> None:
        def has_work() -> bool:
            if self._cache.awaits_disk:
                return bool(self._ready())
            if self._fetch and not self._live:  # later jobs are looked at when this times out
                return self._fetch.result.done()
            return bool(self._waiting or self._live)

        seconds = _DISK_SECONDS if self._cache.awaits_disk else _IDLE_SECONDS
        with self._arrival:
            self._arrival.wait_for(has_work, seconds)
            self._waiting = [job for job in self._waiting if not job.cancelled]

    def _learn_if_idle(self) -> None:
        has_rested = perf_counter() - self._busy_at > _LEARN_AFTER_SECONDS
        if self._learner and has_rested and not self._waiting:
            self._learner.step()

    def _wake(self) -> None:
        with self._arrival:
            self._arrival.notify()

    def _admit(self) -> None:
        if self._fetch and self._fetch.result.done():
            fetch, self._fetch = self._fetch, None
            if not fetch.job.cancelled:
                self._start(fetch.job, self._find(fetch.job), fetch)
        if self._cache.awaits_disk:
            return
        self._awaiting_room = []
        behind = {self._fetch.job, *self._fetch.followers} if self._fetch else set()
        for job in [job for job in self._waiting if not job.cancelled and job not in behind]:
            admitted = len(self._live) + len(self._being_fetched)
            if admitted == self._max_live or self._cache.awaits_disk:
                return
            if admitted and not self._fits(self._bytes_for(job)):
                return  # later jobs wait too, or a long prompt might never start
            found = self._find(job)
            if any(is_worth_waiting_for(live, job.prompt.key, found.length) for live in self._live):
                continue
            if self._archive and (points := self._archive.longer_points(job, found.length)):
                if self._fetch:  # one at a time, as the next may well share its prefix
                    self._fetch.followers.add(job)
                elif self._make_room(job):
                    self._fetch = self._archive.fetch(job, points, self._wake)
            elif all(found.entry is not live.entry for live in self._live):
                self._start(job, found)
            elif self._make_room(job):  # the fork must have its copy before its source runs again
                self._start(job, found)
                self._separate_forks()

    def _make_room(self, job: Job) -> bool:
        """Evicts for a job that takes its memory as soon as it starts, and says whether that memory
        is free. If writes still hold it, the job keeps its claim until they end."""
        self._awaiting_room = [job]
        self._trim_cache()
        if not self._cache.awaits_disk:
            self._awaiting_room = []
        return not self._awaiting_room

    def _find(self, job: Job) -> Found:
        return self._cache.find(job.prompt.key, [live.entry for live in self._live])

    def _start(self, job: Job, found: Found, fetch: Fetch | None = None) -> None:
        started = []
        with self._failure_reported([job]):
            entry = (fetch and fetch.entry(self._cache.new_prefix())) or self._cache.take(found)
            cached, entry.retention = len(entry.prefix.tokens), job.retention
            sequence = entry.start(self._decoder, job.prompt, job.settings, found.fork)
            started = [live := LiveJob(job, entry, sequence)]
            live.seconds = starting_seconds(live, self._live)
            job.listener(Started(cached))
        with self._arrival:
            self._waiting.remove(job)
            self._live += started

    def _take_turn(self) -> None:
        self._retire_finished()
        self._trim_cache()
        self._separate_forks()
        if turn := self._next_turn(self._ready()):
            self._run_turn(turn, is_in_a_pause=False)
            self._retire_finished()

    def _next_turn(self, ready: list[LiveJob]) -> list[LiveJob]:
        """Only these may be held through a chunk, as others can be evicted in its pauses."""
        return next_turn(ready, lambda: self._decoder.target.verdicts.packs) if ready else []

    def _run_turn(self, turn: list[LiveJob], is_in_a_pause: bool) -> None:
        """Runs a chunk or a cycle for these jobs."""
        started, pauses = perf_counter(), Pauses(perf_counter)
        if turn[0].sequence.is_reading:
            self._report()  # a chunk can take seconds
            self._prefill(turn, None if is_in_a_pause else pauses)
        else:
            self._step(turn)
        seconds = perf_counter() - started - pauses.seconds
        for live in turn:
            live.seconds += seconds

    def _pause(self, paused: LiveJob, pauses: Pauses) -> None:
        """Between two layers of a chunk, lets new jobs in and gives short ones their turns."""
        if pauses.is_due and (ready := self._short_jobs(paused)):
            mx.synchronize()  # the chunk's layer must not share memory or errors with a turn
            while ready and pauses.is_due and not self._stopping:
                started = perf_counter()
                self._run_turn(self._next_turn(ready), is_in_a_pause=True)
                del ready  # or a job that has ended would keep its memory after its eviction
                with self._failure_reported([]):
                    mx.synchronize()
                ready = self._short_jobs(paused)  # in their time, or the pause might never end
                pauses.add(perf_counter() - started)
        pauses.pass_up()
        self._report()

    def _short_jobs(self, paused: LiveJob) -> list[LiveJob]:
        """Lets jobs come and go, and gives those that may run in the pause."""
        self._admit()
        self._retire_finished(paused)
        self._trim_cache()
        self._separate_forks()
        return [live for live in self._ready() if live is not paused and is_short(live)]

    def _separate_forks(self) -> None:
        """While a fork holds another's buffers, a write to them copies them all, and evicting
        them frees nothing."""
        for live in self._ready():
            if live.entry.borrowed == len(live.sequence.prefix.tokens) > 0:
                with self._failure_reported([live.job]):
                    self._decoder.reserve(live.sequence)

    def _ready(self) -> list[LiveJob]:
        """Once replies outgrow the memory, the oldest finishes first. And no prompt takes more of
        it while evicted conversations, which are being written, hold more than they may."""
        ready = self._live if self._fits(0) else self._live[:1]
        return [live for live in ready if live.sequence.generated or not self._cache.awaits_disk]

    def _prefill(self, turn: list[LiveJob], pauses: Pauses | None) -> None:
        """`pauses` is None inside another chunk's pause."""
        with self._failure_reported([]):
            mx.synchronize()  # so that a GPU error in the chunk is no reply's
        jobs = [live.job for live in turn]
        with self._failure_reported(jobs, runs_alone=True), ExitStack() as guards:
            for live in turn:
                keep = partial(self._cache.give_back, live.entry)
                guards.enter_context(going_back_on_gpu_error(live.sequence.prefix, keep))
            if len(turn) > 1:
                self._decoder.read_together([live.sequence for live in turn])
            else:
                self._read_chunk(turn[0], pauses)
            for live in turn:
                live.take_chunk()

    def _read_chunk(self, live: LiveJob, pauses: Pauses | None) -> None:
        sequence = live.sequence
        done, step = len(sequence.prefix.tokens), sequence.settings.prefill_step_size
        if not pauses:
            chunk = frugal_chunk(min(step, SMALL_CHUNK))
        elif len(self._live) > 1:
            chunk = self._capacity.chunk_after(done, min(step, _SHARED_CHUNK))
        else:
            chunk = self._capacity.chunk_after(done, step)
        if pauses and live.unread > SMALL_CHUNK:
            self._paused = [live.job]
            try:
                self._decoder.read(sequence, chunk, partial(self._pause, live, pauses))
            finally:
                self._paused = []
        else:
            self._decoder.read(sequence, chunk)

    def _step(self, batch: list[LiveJob]) -> None:
        with self._failure_reported([live.job for live in batch]):
            # A step that is started ahead would run in the time of a job outside the batch.
            look_ahead = len(batch) == len(self._live)
            sequences = [live.sequence for live in batch]
            for sequence in sequences:
                if self._learner and not sequence.generated:
                    self._learner.watch(sequence)
            emitted = self._decoder.step(sequences, look_ahead, meanwhile=self._report)
            for live, tokens in zip(batch, emitted, strict=True):
                with self._failure_reported([live.job]):
                    live.take(tokens)

    def _report(self) -> None:
        for live in list(self._live):
            with self._failure_reported([live.job]):
                live.report()

    def _retire_finished(self, paused: LiveJob | None = None) -> None:
        while live := next((x for x in self._live if x.is_done and x is not paused), None):
            with self._failure_reported([live.job]):
                if self._learner:
                    self._learner.take(live.sequence, live.job.retention)
                self._cache.give_back(live.entry)
            self._remove([live.job])

    def _remove(self, jobs: list[Job]) -> None:
        with self._arrival:
            self._live = [live for live in self._live if live.job not in jobs]
        self._trim_cache()
        if not self._live:
            let_failed_work_end()  # what still runs is for jobs that are gone
            trim_buffer_cache()
            self._decoder.save_costs()

    @contextmanager
    def _failure_reported(self, jobs: list[Job], runs_alone: bool = False) -> Iterator[None]:
        """Fails these jobs on an exception, and drops their caches, which may be halfway.

        A GPU error also fails every reply and a paused chunk, as each may have had work running,
        unless the caller knows that its own work `runs_alone`.
        """
        try:
            yield
        except Exception as raised:
            error = as_gpu_error(raised) or raised
            if isinstance(error, GpuError):
                _log.error("%s", error)
                let_failed_work_end()
                replies = [live.job for live in self._live if not live.sequence.is_reading]
                jobs = jobs if runs_alone else jobs + replies + self._paused
            elif not isinstance(error, DFlashError):
                _log.exception("A request failed inside the engine.")
            for job in jobs:
                _fail(job, error.with_traceback(None))  # the frames would keep its caches alive
            if jobs:
                self._remove(jobs)

    @property
    def _being_fetched(self) -> list[Job]:
        return [self._fetch.job] if self._fetch else []

    def _bytes_for(self, job: Job) -> int:
        return self._capacity.bytes_for(len(job.prompt.tokens), len(job.prompt.save_points) or 1)

    def _room(self) -> int:
        sizes = ((len(live.sequence.tokens), live.points) for live in self._live)
        live = sum(self._capacity.bytes_for(*size) for size in sizes)
        coming = sum(map(self._bytes_for, self._being_fetched + self._awaiting_room))
        return self._capacity.room - live - coming

    def _fits(self, needed: int) -> bool:
        """Whether that many bytes fit beside the live jobs, which give up spare points for it."""
        for live in self._live:
            while live.entry.has_spare_point and needed > self._room():
                live.entry.drop_point()
        return needed <= self._room()

    def _trim_cache(self) -> None:
        budget = min(self._capacity.cache_bytes, max(self._room(), 0))
        with self._failure_reported([]):  # an eviction waits for the GPU
            self._cache_bytes = self._cache.shrink(budget)

    def _abandon_jobs(self) -> list[Entry]:
        """Fails every job, and gives the entries of those that were live."""
        with self._arrival:
            self.is_running, self._stopping = False, True
            jobs = self._waiting + [live.job for live in self._live]
            entries = [live.entry for live in self._live]
            self._waiting, self._live = [], []
        for job in jobs:
            _fail(job, Stopping())
        let_failed_work_end()
        return entries

    def _save_for_the_next_start(self, interrupted: list[Entry]) -> None:
        self._decoder.save_costs()
        if self._archive:
            for entry in interrupted:
                self._cache.give_back(entry)
            self._archive.close()


def _fail(job: Job, error: Exception) -> None:
    if not job.cancelled:
        job.cancel()
        with suppress(Exception):  # the listener itself may be what failed
            job.listener(Failed(error))
