"""From a request's first byte to the engine's queue. Only so many are at this stage at once."""

import asyncio
import threading
from collections.abc import Callable
from typing import TypeVar

from fastapi import Request
from starlette.requests import ClientDisconnect

from dflash2_mlx.chat.template import ChatPrompt
from dflash2_mlx.engine.job import Busy

from . import limits
from .ask import Ask, Chat, Object
from .dialects.dialect import Dialect, Replies
from .errors import invalid
from .http.body import parse_object, read_body
from .http.log import note
from .http.responding import Responding, leaves
from .jobs import CheckWanted, count_tokens, plan
from .reply import Choice, Exchange
from .served import Served

_Prepared = TypeVar("_Prepared")
_EXPLAINED_IMAGES = 3
_NOTED_KINDS = 10
_SAVE_HEADER = "X-Dflash2-Save-Prompts"


class Intake:
    def __init__(self, served: Served) -> None:
        self._served, self._admitted = served, 0
        self._threads = asyncio.Semaphore(limits.PREPARING_THREADS)

    async def answer(self, http: Request, dialect: Dialect) -> Responding:
        def prepare(body: Object, check_wanted: CheckWanted) -> tuple[Ask, list[Choice], Replies]:
            translation = dialect(body)
            choices = plan(self._served, ask := translation.ask(), check_wanted)
            return ask, choices, translation.replies(self._served)

        saves = _says_to_save(http)
        ask, choices, replies = await self._prepared(http, prepare)
        if ask.in_memory_only or (ask.stored if saves is None else saves) is False:
            ask.retention.is_off_disk = True
        left_out = 0
        if isinstance(ask.prompt, Chat) and isinstance(prompt := choices[0].job.prompt, ChatPrompt):
            _note_what_is_left_out(http, ask.prompt, prompt)
            left_out = len(prompt.left_out)
        exchange = Exchange(self._served.engine, choices, ask.n)
        return Responding(exchange, replies, ask.streams, left_out)

    async def count(self, http: Request, dialect: Dialect) -> int:
        """The tokens of the request's prompt."""

        def prepare(body: Object, check_wanted: CheckWanted) -> int:
            return count_tokens(self._served, dialect(body).ask(), check_wanted)

        return await self._prepared(http, prepare)

    async def _prepared(
        self, http: Request, prepare: Callable[[Object, CheckWanted], _Prepared]
    ) -> _Prepared:
        if self._admitted >= self._served.max_jobs:
            raise Busy
        self._admitted += 1
        try:
            # A server that gives the model no images need not hold as many.
            is_blind = self._served.template.images.fault
            pieces = await read_body(http, limits.BODY_BYTES if is_blind else limits.ATTACHED_BYTES)
            async with self._threads:
                await _check_present(http)
                prepared = await _off_the_loop(http, lambda check: prepare(_taken(pieces), check))
            await _check_present(http)
        finally:
            self._admitted -= 1
        return prepared


def _taken(pieces: list[bytes]) -> Object:
    """Parses the pieces and empties their list, so that no third copy of a body is in memory."""
    body = b"".join(pieces)
    pieces.clear()
    return parse_object(body)


async def _off_the_loop(http: Request, work: Callable[[CheckWanted], _Prepared]) -> _Prepared:
    """Runs `work` on a thread, with a check that raises once the client has left."""
    is_gone = threading.Event()

    def check_wanted() -> None:
        if is_gone.is_set():
            raise ClientDisconnect

    leaving = asyncio.create_task(leaves(http.receive))
    leaving.add_done_callback(lambda _: is_gone.set())  # also when it is cancelled at shutdown
    try:
        return await asyncio.to_thread(work, check_wanted)
    finally:
        leaving.cancel()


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


async def _check_present(http: Request) -> None:
    if await http.is_disconnected():
        raise ClientDisconnect
