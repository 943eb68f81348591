"""A request's way from its first byte to its model's queue."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, closing, contextmanager
from functools import partial
from typing import NamedTuple, Protocol, TypeVar

from fastapi import Request
from starlette.requests import ClientDisconnect

from dflash2_mlx.chat.template import ChatPrompt
from dflash2_mlx.engine.job import Busy

from . import limits
from .ask import Ask, Chat, Object
from .catalog import Slot
from .dialects.dialect import Dialect, Replies, Translation
from .errors import invalid
from .http.body import parse_object, read_body
from .http.log import note
from .http.responding import Responding, leaves
from .jobs import CheckWanted, count_tokens, plan
from .monitoring.activity import Activity
from .pool import Pool
from .reply import Choice, Exchange
from .served import Served

_EXPLAINED_IMAGES = 3
_NOTED_KINDS = 10
_SAVE_HEADER = "X-Dflash2-Save-Prompts"


class ForModel(Protocol):
    """What a parsed request says of its model, as `Ask` does."""

    @property
    def model(self) -> str | None: ...

    @property
    def keep_seconds(self) -> float | None: ...


Parsed = TypeVar("Parsed", bound=ForModel)
Result = TypeVar("Result")


class Intake:
    """Only so many requests are at this stage at once, those that wait for a load included."""

    def __init__(self, pool: Pool, activity: Activity) -> None:
        self._pool, self._activity, self._admitted = pool, activity, 0
        self._threads = asyncio.Semaphore(limits.PREPARING_THREADS)

    async def answer(self, http: Request, dialect: Dialect) -> Responding:
        saves = _says_to_save(http)
        async with self._with_model(http, partial(_Translated.of, dialect)) as (
            parsed,
            served,
            run,
        ):
            ask = parsed.ask
            choices, replies = await run(partial(parsed.planned, served))
            if ask.in_memory_only or (ask.stored if saves is None else saves) is False:
                ask.retention.is_off_disk = True
            left_out, prompt = 0, choices[0].job.prompt
            if isinstance(ask.prompt, Chat) and isinstance(prompt, ChatPrompt):
                _note_what_is_left_out(http, ask.prompt, prompt)
                left_out = len(prompt.left_out)
            exchange = Exchange(served.engine, choices, ask.n)
        following = self._activity.following(served.name, exchange)
        return Responding(exchange, replies, ask.streams, following, left_out)

    async def count(self, http: Request, dialect: Dialect) -> int:
        """The tokens of the request's prompt."""
        return await self.work(http, lambda body: dialect(body).ask(), count_tokens)

    async def work(
        self,
        http: Request,
        parse: Callable[[Object], Parsed],
        work: Callable[[Served, Parsed, CheckWanted], Result],
    ) -> Result:
        """For a route that needs the request's model, and no reply. Both run off the event loop."""
        async with self._with_model(http, parse) as (parsed, served, run):
            return await run(partial(work, served, parsed))

    @asynccontextmanager
    async def _with_model(
        self, http: Request, parse: Callable[[Object], Parsed]
    ) -> AsyncIterator[tuple[Parsed, Served, "_Worker"]]:
        catalog = self._pool.catalog

        def read(_: CheckWanted) -> tuple[Parsed, Slot]:
            parsed = parse(_taken(pieces))
            return parsed, catalog.find(parsed.model)

        with self.admission():
            # A server that gives its models no images need not hold as many.
            is_blind = all(slot.is_blind for slot in catalog.known)
            pieces = await read_body(http, limits.BODY_BYTES if is_blind else limits.ATTACHED_BYTES)
            with closing(_Worker(http, self._threads)) as run:
                parsed, slot = await run(read)
                if slot is not catalog.default or len(catalog.named) > 1:
                    note(http.scope, slot.name)
                async with self._pool.using(slot, parsed.keep_seconds, run.leaving) as served:
                    yield parsed, served, run

    @contextmanager
    def admission(self) -> Iterator[None]:
        """Holds one of the places, or refuses the request."""
        if self._admitted >= self._pool.most_jobs:
            raise Busy
        self._admitted += 1
        try:
            yield
        finally:
            self._admitted -= 1


class _Translated(NamedTuple):
    translation: Translation
    ask: Ask
    model: str | None
    keep_seconds: float | None

    @classmethod
    def of(cls, dialect: Dialect, body: Object) -> "_Translated":
        ask = (translation := dialect(body)).ask()
        return cls(translation, ask, ask.model, ask.keep_seconds)

    def planned(self, served: Served, check_wanted: CheckWanted) -> tuple[list[Choice], Replies]:
        return plan(served, self.ask, check_wanted), self.translation.replies(served)


class _Worker:
    """Runs a request's work on a thread, with a check that raises once the client has left."""

    def __init__(self, http: Request, threads: asyncio.Semaphore) -> None:
        self._threads = threads
        self.leaving = asyncio.create_task(leaves(http.receive))

    async def __call__(self, work: Callable[[CheckWanted], Result]) -> Result:
        async with self._threads:
            await asyncio.sleep(0)  # lets `leaving` look
            self._check_wanted()
            result = await asyncio.to_thread(work, self._check_wanted)
        self._check_wanted()
        return result

    def close(self) -> None:
        self.leaving.cancel()

    def _check_wanted(self) -> None:
        if self.leaving.done():  # also when it is cancelled
            raise ClientDisconnect


def _taken(pieces: list[bytes]) -> Object:
    """Parses the pieces and empties their list, so that no third copy of a body is in memory."""
    body = b"".join(pieces)
    pieces.clear()
    return parse_object(body)


def _note_what_is_left_out(http: Request, chat: Chat, prompt: ChatPrompt) -> None:
    if kinds := chat.tools.left_out:
        note(http.scope, f"left out {', '.join(kinds)}: this server runs no tools")
    if unread := list(dict.fromkeys(chat.unread + prompt.unread)):
        note(http.scope, f"in the history: {', '.join(unread[:_NOTED_KINDS])}")
    if prompt.left_out:
        # A history repeats them with every turn, so only the latest are explained.
        note(http.scope, f"images left out: {len(prompt.left_out)}")
        for reason in prompt.left_out[-_EXPLAINED_IMAGES:]:
            note(http.scope, reason)


def _says_to_save(http: Request) -> bool | None:
    """The header of a client whose `store` field is not its user's choice; None without it."""
    value = http.headers.get(_SAVE_HEADER)
    if value is not None and value.lower() not in ("true", "false"):
        raise invalid(None, f"The header {_SAVE_HEADER} must be true or false, not {value!r:.60}.")
    return None if value is None else value.lower() == "true"
