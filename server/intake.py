"""From a request's first byte to the engine's queue. Only so many are at this stage at once."""

import asyncio
from collections.abc import Callable
from typing import TypeVar

from fastapi import Request
from starlette.requests import ClientDisconnect

from dflash2_mlx.engine.job import Busy

from . import limits
from .body import parse_object, read_body
from .choice import Choice
from .exchange import Exchange
from .requests import GenerationRequest
from .responding import Replies, Responding
from .served import Served
from .unsupported import refuse_unsupported

Kind = TypeVar("Kind", bound=GenerationRequest)


class Intake:
    def __init__(self) -> None:
        self._admitted = 0
        self._threads = asyncio.Semaphore(limits.PREPARING_THREADS)

    async def answer(
        self,
        served: Served,
        http: Request,
        kind: type[Kind],
        plan: Callable[[Served, Kind], tuple[list[Choice], Replies]],
    ) -> Responding:
        def prepare(body: bytes) -> tuple[Kind, list[Choice], Replies]:
            request = kind.parse(parse_object(body))
            refuse_unsupported(request)
            return request, *plan(served, request)

        if self._admitted >= served.max_jobs:
            raise Busy
        self._admitted += 1
        try:
            body = await read_body(http)
            async with self._threads:
                await _check_present(http)
                request, choices, replies = await asyncio.to_thread(prepare, body)
            await _check_present(http)
        finally:
            self._admitted -= 1
        return Responding(request, Exchange(served.engine, request, choices), replies)


async def _check_present(http: Request) -> None:
    if await http.is_disconnected():
        raise ClientDisconnect
