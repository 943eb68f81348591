"""Sending a reply, whole or streamed, for as long as its client stays."""

import asyncio
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial

from fastapi import Response
from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from .. import limits
from ..dialects.dialect import EVENT_STREAM, Replies
from ..errors import as_api_error
from ..reply import Exchange, Piece, Progress
from .log import ProgressLog, note_reply

LEFT_OUT_HEADER = "X-Dflash2-Images-Left-Out"
# What the event loop turns into events in one go: a few milliseconds of work.
_PIECES_AT_ONCE, _SCORED_AT_ONCE = 16, 64
_STREAM_HEADERS = {
    "cache-control": "no-cache",
    "x-accel-buffering": "no",  # or nginx would hold the events back
}


class Responding(Response):
    def __init__(
        self,
        exchange: Exchange,
        replies: Replies,
        streams: bool,
        following: AbstractContextManager,
        images_left_out: int = 0,
    ) -> None:
        """The reply is sent inside `following`, which so hears how it ended."""
        super().__init__()
        self._exchange, self._replies, self._streams = exchange, replies, streams
        self._told = {LEFT_OUT_HEADER: str(images_left_out)} if images_left_out else {}
        self._progress_log = ProgressLog()
        self._following = following

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._following:
            await self._send(scope, receive, send)

    async def _send(self, scope: Scope, receive: Receive, send: Send) -> None:
        reply = self._stream(send) if self._streams else self._send_whole(scope, receive, send)
        sending, leaving = asyncio.create_task(reply), asyncio.create_task(leaves(receive))
        try:
            await asyncio.wait([sending, leaving], return_when=asyncio.FIRST_COMPLETED)
            if not sending.done():
                raise ClientDisconnect
            sending.result()
        finally:
            sending.cancel()
            leaving.cancel()
            self._exchange.close()
            note_reply(scope, self._exchange)

    async def _send_whole(self, scope: Scope, receive: Receive, send: Send) -> None:
        pieces: list[Piece] = []
        while not self._exchange.is_finished:
            pieces += await self._exchange.next_pieces(partial(self._tell, None))
        # Off the loop: a long reply's log-probabilities take seconds.
        body = await asyncio.to_thread(self._whole_body, pieces)
        await Response(body, 200, self._told, "application/json")(scope, receive, send)

    def _whole_body(self, pieces: list[Piece]) -> str:
        choices = [_joined(pieces, index) for index in range(len(self._exchange.choices))]
        return self._replies.whole(choices, self._exchange.totals())

    async def _stream(self, send: Send) -> None:
        kind = {"content-type": f"{self._replies.stream_type}; charset=utf-8"}
        headers = Headers(kind | _STREAM_HEADERS | self._told).raw
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        exchange, replies = self._exchange, self._replies
        try:
            await _write(send, replies.opening(exchange.totals()))
            while not exchange.is_finished:
                pieces = await exchange.next_pieces(partial(self._tell, send))
                for start in range(0, len(pieces) or 1, _PIECES_AT_ONCE):
                    text = await self._events(pieces[start : start + _PIECES_AT_ONCE])
                    await _write(send, text or replies.sign_of_life())
            closing = replies.closing(exchange.totals())
        except ClientDisconnect:
            raise
        except Exception as error:
            await _write(send, replies.failure(as_api_error(error)), last=True)
            raise
        await _write(send, closing, last=True)

    async def _tell(self, stream: Send | None, progress: Progress) -> None:
        """The comment is `mlx_lm.server`'s, which some clients show as a bar."""
        self._progress_log.tell(progress)
        if stream and self._replies.stream_type == EVENT_STREAM:
            await _write(stream, f": keepalive {progress.done}/{progress.total}\n\n")

    async def _events(self, pieces: list[Piece]) -> str:
        """Other requests get their turn meanwhile, however much a client has let pile up."""

        def events() -> str:
            return "".join(map(self._replies.events, pieces))

        if sum(len(piece.scored) for piece in pieces) > _SCORED_AT_ONCE:
            return await asyncio.to_thread(events)
        await asyncio.sleep(0)  # a write that finds room does not yield
        return events()


def _joined(pieces: list[Piece], choice: int) -> Piece:
    own = [piece for piece in pieces if piece.choice == choice]
    return replace(
        own[-1],
        events=[event for piece in own for event in piece.events],
        scored=[token for piece in own for token in piece.scored],
    )


async def _write(send: Send, text: str, last: bool = False) -> None:
    try:
        async with asyncio.timeout(limits.STALLED_READER_SECONDS):
            await send({"type": "http.response.body", "body": text.encode(), "more_body": not last})
    except OSError:  # a timeout is one
        raise ClientDisconnect from None


async def leaves(receive: Receive) -> None:
    """Returns when the client has left. The request's body must have been read."""
    while (await receive())["type"] != "http.disconnect":
        pass
