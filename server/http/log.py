"""The outermost layer: it turns what a request raises into a reply, and logs one line."""

import asyncio
import logging
import traceback
from collections.abc import Callable
from time import perf_counter

from fastapi import Response
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from dflash2_mlx.engine.job import Stopping

from .. import limits
from ..errors import ApiError, as_api_error
from ..reply import Exchange, Progress

logger = logging.getLogger("dflash2_mlx.server")
_NOTE = "dflash2.note"
_POLLED = ("/metrics", "/status")  # a line for each would bury the rest
_CLIENT_LEFT = 499  # nginx's; it is only logged


class Logged:
    def __init__(self, app: ASGIApp, envelope: Callable[[str, ApiError], str]) -> None:
        """`envelope` gives the JSON of an error, as the API of that path writes it."""
        self._app, self._envelope = app, envelope

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        began, status, notes = perf_counter(), 0, scope.setdefault(_NOTE, [])

        async def watched(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            await self._app(scope, receive, watched)
        except ClientDisconnect:
            status = _CLIENT_LEFT
            notes.append("the client left")
        except (Exception, asyncio.CancelledError) as cause:  # cancelled only at shutdown
            error = as_api_error(cause if isinstance(cause, Exception) else Stopping())
            if not status:
                body = self._envelope(scope["path"], error)
                response = Response(body, error.status, error.headers, "application/json")
                await response(scope, receive, send)
            status = error.status
            notes.append(f"{error.code}: {printable(str(error))}")
            if status == 500:
                notes[-1] += _indented(traceback.format_exception(cause))
        request = printable(f"{scope['method']} {scope['path']}")
        line = " | ".join([f"{request} {status} in {perf_counter() - began:.2f} s", *notes])
        logger.log(_level(status, scope["path"]), line)


def _level(status: int, path: str) -> int:
    if status == 500:
        return logging.ERROR
    if status >= 400:
        return logging.WARNING
    return logging.DEBUG if path in _POLLED else logging.INFO


def note(scope: Scope, text: str) -> None:
    """Adds to the request's line."""
    scope[_NOTE].append(printable(text))


def note_reply(scope: Scope, exchange: Exchange) -> None:
    (counts, timings), notes = exchange.totals(), scope[_NOTE]
    notes.append(f"prompt {counts.prompt}, cached {counts.cached}")
    if timings:
        notes += [
            f"first token in {timings.queue_seconds + timings.prompt_seconds:.2f} s",
            f"{counts.written} tokens at {timings.tokens_per_second:.1f} tokens/s",
            f"acceptance length {timings.acceptance_length:.2f}",
        ]
    if exchange.is_finished:
        notes.append(", ".join(sorted({str(choice.finish_reason) for choice in exchange.choices})))


class ProgressLog:
    """A line now and then while one request's prompt is read. A quick prompt gets none."""

    def __init__(self) -> None:
        self._began = self._logged_at = 0.0

    def tell(self, progress: Progress) -> None:
        (done, total), now = progress, perf_counter()
        if not self._began:
            self._began = self._logged_at = now
        elif done < total and now - self._logged_at >= limits.LOGGED_PROGRESS_SECONDS:
            self._logged_at = now
            rate = done / (now - self._began)
            logger.info(f"Reading a prompt: {done:,} of {total:,} tokens, at {rate:,.0f} tokens/s")


def printable(text: str) -> str:
    """The text without line breaks or a terminal's control codes, whoever wrote it."""
    return text[:300].encode("unicode_escape").decode()


def _indented(parts: list[str]) -> str:
    return "".join(f"\n    {printable(line)}" for line in "".join(parts).splitlines())
