"""One model's engine: its queue, its prefix cache, and the chunks and cycles of its jobs."""

import logging
import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from time import perf_counter
from typing import NamedTuple

import mlx.core as mx

from ..decoding.decoder import Decoder
from ..errors import DFlashError, RankFailure
from ..loading.capacity import Capacity
from ..ranks.rank import joined_rank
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
from .rota import Rota
from .turns import SMALL_CHUNK, Pauses, is_worth_waiting_for, next_turn, starting_seconds

_log = logging.getLogger("dflash2_mlx")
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

    @classmethod
    def of(
        cls, live: int, waiting: int, cache: int, budget: int, learning: Learning | None
    ) -> "Status":
        """With the process's memory as it is now."""
        active = mx.get_active_memory()
        memory = active, mx.get_cache_memory(), max(mx.get_peak_memory(), active)
        return cls(live, waiting, cache, *memory, budget, learning)


class Engine:
    """Any thread may call `submit`, `status`, `stop` and `fail_all`. The rest is for the thread
    that runs the model, and most of it for the `Rota`, which says whose turn it is."""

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
        rota: Rota | None = None,
    ) -> None:
        self.vocab_size = decoder.target.parts.vocab_size
        self.has_drafter = decoder.proposer is not None
        self.is_running = self.is_stopping = False
        self.capacity = capacity  # the rota narrows it while there are other engines
        self.max_jobs = max_live + max_waiting
        self.live: list[LiveJob] = []
        self.fetch: Fetch | None = None  # its job has been admitted, but is listed as waiting
        self._decoder, self._max_live, self._rota = decoder, max_live, rota or Rota()
        self._cache = PrefixCache(partial(decoder.new_prefix, cache_options), max_cached, archive)
        self._archive, self._learner, self._awake = archive, learner, StayAwake()
        self._waiting: list[Job] = []
        self._awaiting_room: list[Job] = []  # the next one, while evictions for it are written
        self._paused: list[Job] = []  # the one whose chunk is under way while others have turns
        self._cache_bytes = 0

    def submit(self, jobs: list[Job]) -> None:
        """Queues all of the jobs, or none."""
        with self._rota.arrival:
            if self.is_stopping:
                raise Stopping
            known = self._waiting + [live.job for live in self.live if not live.is_done]
            if sum(not job.cancelled for job in known) + len(jobs) > self.max_jobs:
                raise Busy
            self._waiting += jobs
            self._rota.arrival.notify()

    def status(self) -> Status:
        waiting = sum(not job.cancelled for job in self._waiting)
        learning = self._learner.status if self._learner else None
        budget = self.capacity.total_bytes
        return Status.of(len(self.live), waiting, self._cache_bytes, budget, learning)

    def stop(self) -> None:
        self.is_stopping = True

    def fail_all(self, error: Exception) -> None:
        """Stops, and tells every job so without waiting for the turn that is running."""
        with self._rota.arrival:
            self.is_stopping = True
            jobs = self._waiting + [live.job for live in self.live]
        for job in jobs:
            _tell_of_failure(job, error)

    def run(self) -> None:
        """Serves jobs until `stop`. No other thread may run the model meanwhile."""
        with self.running():
            while not self.is_stopping:
                self._rota.turn()

    @contextmanager
    def running(self) -> Iterator[None]:
        """Has it take part in the rota's turns. At the end, it fails the jobs that are left and
        saves its conversations."""
        mx.reset_peak_memory()
        self.is_running = True
        try:
            with (
                self._rota.serving(self),
                wired_limit(self._decoder.model, self._decoder.drafter),
                closing(self._awake),
            ):
                yield
        finally:
            interrupted = self._abandon_jobs()
        self._save_for_the_next_start(interrupted)

    @property
    def is_idle(self) -> bool:
        return not (self._waiting or self.live)

    @property
    def waits_since(self) -> float:
        return self._waiting[0].made_at if self._waiting else math.inf

    @property
    def awaits_disk(self) -> bool:
        return self._cache.awaits_disk

    @property
    def claimed_bytes(self) -> int:
        """The memory of its live jobs, and of those that are about to start."""
        sizes = ((len(live.sequence.tokens), live.points) for live in self.live)
        coming = self._being_fetched + self._awaiting_room
        live = sum(self.capacity.bytes_for(*size) for size in sizes)
        return live + sum(map(self._bytes_for, coming))

    def shrink_cache(self, room: int) -> int:
        """Keeps the prefix cache within its own size and `room`. Gives the bytes that it holds."""
        with self._failure_reported([]):  # an eviction waits for the GPU
            self._cache_bytes = self._cache.shrink(min(self.capacity.cache_bytes, room))
        return self._cache_bytes

    def do_chores(self, idle_seconds: float) -> None:
        """Between two turns: a step of learning if all have rested, and the disk's upkeep."""
        if self._learner and idle_seconds > _LEARN_AFTER_SECONDS:
            self._learner.step()
        if self._archive:
            with self._failure_reported([]):
                self._archive.do_what_is_due()

    def prepare_to_admit(self) -> None:
        """Forgets what clients have given up, and starts the job whose prefix has been fetched."""
        self._cache.drop_deleted()
        if self.fetch and self.fetch.result.done():
            fetch, self.fetch = self.fetch, None
            if not fetch.job.cancelled:
                self._start(fetch.job, self._find(fetch.job), fetch)
            elif self._archive:
                self._archive.drop(fetch)
        with self._rota.arrival:
            self._waiting = [job for job in self._waiting if not job.cancelled]
        if not self._rota.awaits_disk:
            self._awaiting_room = []

    def admit(self) -> bool:
        """Starts the waiting jobs that can start. False if one of them waits for memory."""
        rota, behind = self._rota, {self.fetch.job, *self.fetch.followers} if self.fetch else set()
        for job in [job for job in self._waiting if not job.cancelled and job not in behind]:
            if len(self.live) + len(self._being_fetched) == self._max_live:
                break
            has_company = any(engine.live or engine.fetch for engine in rota.engines)
            if rota.awaits_disk or (has_company and not rota.fits(self._bytes_for(job))):
                return False
            found = self._find(job)
            if any(is_worth_waiting_for(live, job.prompt.key, found.length) for live in self.live):
                continue
            if self._archive and (points := self._archive.longer_points(job, found.length)):
                if self.fetch:  # one at a time, as the next may well share its prefix
                    self.fetch.followers.add(job)
                elif self._make_room(job):
                    self.fetch = self._archive.fetch(job, points, rota.wake)
            elif all(found.entry is not live.entry for live in self.live):
                self._start(job, found)
            elif self._make_room(job):  # the fork must have its copy before its source runs again
                self._start(job, found)
                self.separate_forks()
        return True

    def _make_room(self, job: Job) -> bool:
        """Evicts for a job that takes its memory as soon as it starts, and says whether that memory
        is free. If writes still hold it, the job keeps its claim until they end."""
        self._awaiting_room = [job]
        self._rota.trim_caches()
        if not self._rota.awaits_disk:
            self._awaiting_room = []
        return not self._awaiting_room

    def _find(self, job: Job) -> Found:
        return self._cache.find(job.prompt.key, [live.entry for live in self.live])

    def _start(self, job: Job, found: Found, fetch: Fetch | None = None) -> None:
        started = []
        with self._failure_reported([job]):
            entry = (fetch and fetch.entry(self._cache.new_prefix())) or self._cache.take(found)
            cached, entry.retention = len(entry.prefix.tokens), job.retention
            sequence = entry.start(self._decoder, job.prompt, job.settings, found.fork)
            started = [live := LiveJob(job, entry, sequence)]
            live.seconds = starting_seconds(live, self._rota.live)
            job.listener(Started(cached))
        with self._rota.arrival:
            self._waiting.remove(job)
            self.live += started

    def next_turn(self, ready: list[LiveJob]) -> list[LiveJob]:
        return next_turn(ready, lambda: self._decoder.target.verdicts.packs)

    def run_turn(
        self,
        turn: list[LiveJob],
        pauses: Pauses | None = None,
        pause: Callable[[], None] | None = None,
    ) -> None:
        """Runs a chunk or a cycle for these jobs. A long chunk calls `pause` between its layers,
        whose time `pauses` counts. A turn that is itself in a pause has neither."""
        self._awake.renew()
        started = perf_counter()
        if turn[0].sequence.is_reading:
            self._rota.report()  # a chunk can take seconds
            self._prefill(turn, pause)
        else:
            self._step(turn)
        seconds = perf_counter() - started - (pauses.seconds if pauses else 0)
        for live in turn:
            live.seconds += seconds

    def separate_forks(self) -> None:
        """While a fork holds another's buffers, a write to them copies them all, and evicting
        them frees nothing."""
        for live in list(self.live):
            is_fork = live.entry.borrowed == len(live.sequence.prefix.tokens) > 0
            if is_fork and live in self._rota.ready():
                with self._failure_reported([live.job]):
                    self._decoder.reserve(live.sequence)

    def synchronize(self) -> None:
        """Waits for the GPU. Its error fails the replies that may have had work running."""
        with self._failure_reported([]):
            mx.synchronize()

    def _prefill(self, turn: list[LiveJob], pause: Callable[[], None] | None) -> None:
        self.synchronize()  # so that a GPU error in the chunk is no reply's
        jobs = [live.job for live in turn]
        with self._failure_reported(jobs, runs_alone=True), ExitStack() as guards:
            for live in turn:
                keep = partial(self._cache.give_back, live.entry)
                guards.enter_context(going_back_on_gpu_error(live.sequence.prefix, keep))
            if len(turn) > 1:
                self._decoder.read_together([live.sequence for live in turn])
            else:
                self._read_chunk(turn[0], pause)
            for live in turn:
                live.take_chunk()

    def _read_chunk(self, live: LiveJob, pause: Callable[[], None] | None) -> None:
        sequence = live.sequence
        done, step = len(sequence.prefix.tokens), sequence.settings.prefill_step_size
        if not pause:
            chunk = frugal_chunk(min(step, SMALL_CHUNK))
        elif len(self._rota.live) > 1:
            chunk = self.capacity.chunk_after(done, min(step, _SHARED_CHUNK))
        else:
            chunk = self.capacity.chunk_after(done, step)
        if pause and live.unread > SMALL_CHUNK:
            self._paused = [live.job]
            try:
                self._decoder.read(sequence, chunk, pause)
            finally:
                self._paused = []
        else:
            self._decoder.read(sequence, chunk)

    def _step(self, batch: list[LiveJob]) -> None:
        with self._failure_reported([live.job for live in batch]):
            # A step that is started ahead would run in the time of a job outside the batch.
            look_ahead = len(batch) == len(self._rota.live)
            sequences = [live.sequence for live in batch]
            for sequence in sequences:
                if self._learner and not sequence.generated:
                    self._learner.watch(sequence)
            emitted = self._decoder.step(sequences, look_ahead, meanwhile=self._rota.report)
            for live, tokens in zip(batch, emitted, strict=True):
                with self._failure_reported([live.job]):
                    live.take(tokens)

    def report(self) -> None:
        for live in list(self.live):
            with self._failure_reported([live.job]):
                live.report()

    def retire_finished(self, paused: LiveJob | None = None) -> None:
        while live := next((x for x in self.live if x.is_done and x is not paused), None):
            with self._failure_reported([live.job]):
                if self._learner:
                    self._learner.take(live.sequence, live.job.retention)
                self._cache.give_back(live.entry)
            self._remove([live.job])

    def _remove(self, jobs: list[Job]) -> None:
        with self._rota.arrival:
            self.live = [live for live in self.live if live.job not in jobs]
        self._rota.trim_caches()
        if not self._rota.live:
            let_failed_work_end()  # what still runs is for jobs that are gone
            trim_buffer_cache()
        if not self.live:
            self._decoder.save_costs()

    @contextmanager
    def _failure_reported(self, jobs: list[Job], runs_alone: bool = False) -> Iterator[None]:
        """Fails these jobs on an exception, and drops their caches, which may be halfway.

        A GPU error also fails every reply and a paused chunk, of any model, as each may have had
        work running, unless the caller knows that its own work `runs_alone`. With several ranks it
        ends them all, as their caches may differ from then on.
        """
        try:
            yield
        except Exception as raised:
            error = as_gpu_error(raised) or raised
            if isinstance(error, GpuError) and (rank := joined_rank()):
                rank.link.fail(f"Rank 0 failed: {error}")
            elif isinstance(error, GpuError):
                _log.error("%s", error)
                let_failed_work_end()
                for engine in [] if runs_alone else self._rota.engines:
                    replies = [live.job for live in engine.live if not live.sequence.is_reading]
                    engine._fail(replies + engine._paused, error)
            elif not isinstance(error, DFlashError | RankFailure):
                _log.exception("A request failed inside the engine.")
            self._fail(jobs, error)

    def _fail(self, jobs: list[Job], error: Exception) -> None:
        for job in jobs:
            _tell_of_failure(job, error.with_traceback(None))  # frames would keep its caches alive
        if jobs:
            self._remove(jobs)

    @property
    def _being_fetched(self) -> list[Job]:
        return [self.fetch.job] if self.fetch else []

    def _bytes_for(self, job: Job) -> int:
        return self.capacity.bytes_for(len(job.prompt.tokens), len(job.prompt.save_points) or 1)

    def _abandon_jobs(self) -> list[Entry]:
        """Fails every job, and gives the entries of those that were live."""
        self.is_running = False
        self.fail_all(Stopping())
        with self._rota.arrival:
            entries = [live.entry for live in self.live]
            self._waiting, self.live = [], []
        let_failed_work_end()
        return entries

    def _save_for_the_next_start(self, interrupted: list[Entry]) -> None:
        self._decoder.save_costs()
        if self._archive:
            for entry in interrupted:
                self._cache.give_back(entry)
            self._archive.close()


def _tell_of_failure(job: Job, error: Exception) -> None:
    if not job.cancelled:
        job.cancel()
        with suppress(Exception):  # the listener itself may be what failed
            job.listener(Failed(error))
