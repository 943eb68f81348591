"""The server's models: when each is loaded, which stay together, and when each leaves."""

import asyncio
import logging
import threading
import time
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, asynccontextmanager, contextmanager, suppress
from functools import partial
from typing import NamedTuple

import mlx.core as mx
from rich.filesize import decimal as size
from starlette.requests import ClientDisconnect

from dflash2_mlx.config import ModelConfig, Say
from dflash2_mlx.engine.job import Stopping
from dflash2_mlx.engine.loop import Status
from dflash2_mlx.engine.recovery import let_failed_work_end
from dflash2_mlx.engine.rota import Rota
from dflash2_mlx.errors import DFlashError, warn
from dflash2_mlx.loading.capacity import Capacity, fit_together
from dflash2_mlx.system.files import folder_bytes
from dflash2_mlx.system.gpu_errors import GpuError, as_gpu_error
from dflash2_mlx.system.hub import cache_folder_of
from dflash2_mlx.system.memory import free_spare_buffers, return_free_memory

from . import limits
from .catalog import Catalog, Slot
from .errors import ApiError
from .served import Served

_log = logging.getLogger("dflash2_mlx")


class Unread(NamedTuple):
    """A model whose files have been checked, and that takes no memory yet."""

    capacity: Capacity
    weight_bytes: int
    load: Callable[[str, Rota], Served]  # under that name, with an engine that is not yet running


# Takes a model's config, whom to tell of its choices, and whether it may download.
Opener = Callable[[ModelConfig, Say, bool], Unread]


class Pool:
    """One thread calls `started` and `run`, which load and run all models. Any may call the rest.

    While a model's weights are read or its conversations are saved, other models' replies pause.
    """

    def __init__(self, catalog: Catalog, opener: Opener, ranks: int = 1) -> None:
        """With several `ranks`, the one model stays loaded until the server stops."""
        self.catalog, self._open, self.ranks = catalog, opener, ranks
        self.has_started = self.is_stopping = False
        self.most_jobs = max(
            slot.config.max_live + slot.config.max_waiting for slot in catalog.named
        )
        self._rota = Rota()
        self._running: dict[Slot, ExitStack] = {}
        self._lock = threading.Lock()  # guards `_wanted`, and a slot's tickets, `served`, `leaving`
        self._wanted: list[Slot] = []  # in the order in which they are to load

    @classmethod
    def of(cls, served: Served) -> "Pool":
        """One model that is already loaded, and stays so. The caller runs its engine."""
        pool = cls(Catalog({served.name: ModelConfig()}, None), _opens_nothing)
        pool.catalog.default.served, pool.has_started = served, True
        pool.most_jobs = served.max_jobs
        return pool

    def check_ready(self) -> None:
        """Refuses a request while the server starts or stops."""
        if self.is_stopping:
            raise Stopping
        if not self.has_started:
            raise self._still_loading(self.catalog.default)
        with self._lock:
            if not all(served.engine.is_running for served in self._served):
                raise ApiError(
                    503, "not_running", "The engine is not running. See the server's log."
                )

    def status(self) -> Status:
        """Of all models together. Requests that wait for a load count as waiting."""
        each = [served.engine.status() for served in self._served]
        awaiting = sum(slot.awaiting for slot in self.catalog.known)
        return (each[0] if each else Status.of(0, 0, 0, 0, None))._replace(
            live=sum(own.live for own in each),
            waiting=sum(own.waiting for own in each) + awaiting,
            cache_bytes=sum(own.cache_bytes for own in each),
            budget_bytes=max((own.budget_bytes for own in each), default=0),
        )

    @asynccontextmanager
    async def using(
        self, slot: Slot, keep_seconds: float | None = None, is_gone: asyncio.Task | None = None
    ) -> AsyncIterator[Served]:
        """Gives the model once it is loaded. It stays until the block and its jobs have ended.

        The wait ends early with `is_gone`, a task that watches the client.
        """
        ticket = self._ticket_for(slot, keep_seconds)
        try:
            if not ticket.done():
                await self._wait(slot, asyncio.wrap_future(ticket), is_gone)
            yield ticket.result()
        finally:
            with self._lock:
                slot.tickets, slot.used_at = (
                    [t for t in slot.tickets if t is not ticket],
                    time.time(),
                )

    async def unload(self, slot: Slot) -> bool:
        """Returns when it has finished its replies and its memory is free; False if not loaded."""
        if self.ranks > 1:
            message = f"{slot.name} runs on {self.ranks} ranks, so it cannot be unloaded."
            raise ApiError(409, "stays_loaded", f"{message} Stop the server to free the memory.")
        if leaving := self._ask_to_leave(slot):
            await asyncio.wrap_future(leaving)
        return leaving is not None

    def stop(self) -> None:
        """A signal handler may call it, as it takes no lock."""
        self.is_stopping = True
        for engine in self._rota.engines:
            engine.stop()

    def fail(self, error: Exception) -> None:
        """Stops, and ends open requests at once, as the models' thread may be stuck."""
        self.is_stopping = True
        for engine in self._rota.engines:
            engine.fail_all(error)

    @contextmanager
    def started(self, say: Say) -> Iterator[None]:
        """Loads the default model, which may be downloaded, and looks at the other named ones.

        At the end, open requests fail and all conversations are saved.
        """
        try:
            self._load(self.catalog.default, say, downloads=True)
            for slot in self.catalog.named[1:]:
                self._look_at(slot)
            self.has_started = True
            yield
        finally:
            self.stop()
            for slot in self.catalog.known:
                self._answer_tickets(slot, Stopping())
            with ExitStack() as closing:
                for slot in self.catalog.known:
                    closing.callback(self._note_gone, slot)
                for slot in self._running:
                    closing.callback(self._close, slot)

    def run(self) -> None:
        """Serves until `stop`."""
        while not self.is_stopping:
            self._turn()
            if slot := self._next_wanted():
                self._load_on_demand(slot)

    @property
    def _served(self) -> list[Served]:
        return [served for slot in self.catalog.known if (served := slot.served)]

    def _ticket_for(self, slot: Slot, keep_seconds: float | None) -> Future[Served]:
        ticket: Future[Served] = _uncancellable()
        with self._lock:
            if self.is_stopping:
                raise Stopping
            slot.tickets = [*slot.tickets, ticket]
            slot.keep_seconds = keep_seconds if self.ranks == 1 else None
            if slot.served and not slot.leaving:
                ticket.set_result(slot.served)
                return ticket
            if slot not in self._wanted:
                self._wanted.append(slot)
        self._rota.wake()
        return ticket

    async def _wait(self, slot: Slot, ticket: asyncio.Future, is_gone: asyncio.Task | None) -> None:
        ends = [ticket, is_gone] if is_gone else [ticket]
        try:
            await asyncio.wait(
                ends, timeout=limits.LOAD_SECONDS, return_when=asyncio.FIRST_COMPLETED
            )
            if ticket.done():
                ticket.result()
            elif is_gone and is_gone.done():
                raise ClientDisconnect
            else:
                raise self._still_loading(slot)
        finally:
            ticket.cancel()

    def _still_loading(self, slot: Slot) -> ApiError:
        progress = (self.catalog.loading or slot).progress or f"{slot.name} is about to load."
        return ApiError(503, "loading", f"{progress} Try again shortly.")

    def _ask_to_leave(self, slot: Slot, reason: str = "as asked") -> Future[None] | None:
        with self._lock:
            if slot in self._running and not slot.leaving:
                slot.leaving = _uncancellable()
                _log.info("Unloading %s, %s.", slot.name, reason)
            return slot.leaving

    def _turn(self) -> None:
        """One turn of the engines, after which idle models may go."""
        self._rota.turn()
        now = time.time()
        for slot in list(self._running):
            if slot.is_in_use:
                slot.used_at = now
            elif (unloads_at := slot.unloads_at) and now >= unloads_at:
                self._ask_to_leave(slot, "which has been idle")
            if slot.leaving and not slot.is_in_use:
                self._unload(slot)

    def _next_wanted(self) -> Slot | None:
        with self._lock:
            self._wanted = [slot for slot in self._wanted if slot.awaiting]
            return next((slot for slot in self._wanted if not slot.served), None)

    def _look_at(self, slot: Slot) -> None:
        try:
            slot.capacity = self._open(slot.config, lambda _: None, False).capacity
        except Exception as error:  # a request for it logs the details
            warn(f"Requests for {slot.name} will fail. {error}")

    def _load_on_demand(self, slot: Slot) -> None:
        started = time.perf_counter()
        _log.info("Loading %s.", slot.name)
        try:
            self._load(slot, lambda line: _log.info("%s: %s", slot.name, line), downloads=False)
        except Exception as error:
            self._answer_tickets(slot, _failure_of(slot, error))
        else:
            _log.info("Loaded %s in %.1f s.", slot.name, time.perf_counter() - started)
            return
        let_failed_work_end()
        return_free_memory()  # out here, where no traceback holds what was read

    def _load(self, slot: Slot, say: Say, downloads: bool) -> None:
        try:
            slot.stage = partial(_opening, slot.config.model if downloads else None)
            self._rota.synchronize()
            unread = self._open(slot.config, say, downloads)
            slot.capacity = unread.capacity
            self._make_room(slot, unread.capacity)
            slot.stage = _reading(unread.weight_bytes)
            served = unread.load(slot.name, self._rota)
            slot.capacity = served.engine.capacity
            self._running[slot] = running = ExitStack()
            running.enter_context(served.engine.running())
            self._limit_images([served])
            self._answer_tickets(slot, served)
        finally:
            slot.stage = None

    def _make_room(self, slot: Slot, capacity: Capacity) -> None:
        """The models that were used last stay, as far as they fit. The others finish first."""
        staying = [capacity]
        for other in sorted(self._running, key=lambda other: -other.used_at):
            if other.capacity and not other.leaving and fit_together([*staying, other.capacity]):
                staying.append(other.capacity)
            else:
                self._ask_to_leave(other, f"as {slot.name} does not fit beside it")
        while leaving := [other.name for other in self._running if other.leaving]:
            self._wait_a_turn(slot, f"waiting for {', '.join(leaving)} to finish and leave")
        with self._rota.setting_aside(capacity):
            while not self._rota.is_within_room:
                self._wait_a_turn(slot, "waiting for other models' replies to free memory")
        self._rota.synchronize()
        free_spare_buffers()  # of the conversations that have been evicted

    def _wait_a_turn(self, slot: Slot, reason: str) -> None:
        if self.is_stopping:
            raise Stopping
        slot.stage = lambda: reason
        self._turn()

    def _answer_tickets(self, slot: Slot, answer: Served | Exception) -> None:
        with self._lock:
            if isinstance(answer, Served):
                slot.served, slot.used_at = answer, time.time()
            for ticket in (ticket for ticket in slot.tickets if not ticket.done()):
                if isinstance(answer, Served):
                    ticket.set_result(answer)
                else:
                    ticket.set_exception(answer)

    def _unload(self, slot: Slot) -> None:
        self._rota.synchronize()
        try:
            self._close(slot)
        except Exception as error:  # the other models go on
            _log.error("%s may not have saved its prompts. %s", slot.name, str(error))
            let_failed_work_end()
        return_free_memory()  # out here, where no traceback holds the model
        self._limit_images([])
        self._note_gone(slot)

    def _close(self, slot: Slot) -> None:
        with self._lock:
            slot.last_abilities, slot.served = slot.abilities, None
        self._running.pop(slot).close()

    def _note_gone(self, slot: Slot) -> None:
        with self._lock:
            leaving, slot.leaving = slot.leaving, None
        if leaving:
            leaving.set_result(None)

    def _limit_images(self, new: list[Served]) -> None:
        """High detail borrows the memory that is spare, which other models' weights lessen."""
        for served in [*new, *self._served]:
            served.template.images.limit_detail(served.engine.capacity.spare_bytes)


def _uncancellable() -> Future:
    """So that one waiter who gives up does not end it for the others."""
    future: Future = Future()
    future.set_running_or_notify_cancel()
    return future


def _opens_nothing(*_: object) -> Unread:
    raise DFlashError("This server has only the model that it was given.")


def _opening(downloadable: str | None) -> str:
    with suppress(OSError):  # a finished download is renamed
        if downloadable and (stored := folder_bytes(cache_folder_of(downloadable))):
            return f"its files are being fetched and checked, and {size(stored)} are on disk"
    return "its files are being checked"


def _reading(weight_bytes: int) -> Callable[[], str]:
    before = mx.get_active_memory()

    def stage() -> str:
        if (read := max(mx.get_active_memory() - before, 0)) < weight_bytes:
            return f"{size(read)} of its {size(weight_bytes)} are read"
        return "its weights are read, and it is being checked"

    return stage


def _failure_of(slot: Slot, raised: Exception) -> Exception:
    """What the requests for a model that did not load are told. It holds no frame of the load."""
    if isinstance(raised, Stopping):
        return Stopping()
    error = as_gpu_error(raised) or raised
    is_explained = isinstance(error, DFlashError | GpuError | OSError)
    _log.error("%s did not load. %s", slot.name, error, exc_info=not is_explained)
    cause = error if is_explained else "The server's log has the details."
    return ApiError(424, "load_failed", f"{slot.name} did not load. {cause}", "model")
