"""Sending a reply, whole or streamed, for as long as its client stays."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import replace

from fastapi import Response
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from . import limits
from .chat_replies import ChatReplies
from .choice import Piece
from .completion_replies import CompletionReplies
from .errors import as_api_error
from .exchange import Exchange
from .log import note_reply
from .requests import GenerationRequest, StreamOptions
from .wire import Drafting, Reply

Replies = ChatReplies | CompletionReplies

STREAM_TYPE = "text/event-stream"
_STREAM_HEADERS = [
    (b"content-type", f"{STREAM_TYPE}; charset=utf-8".encode()),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx would hold the events back
]
# JSON allows these raw, but clients that read with `splitlines` would cut an event at them.
_LINE_BREAKS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}
_NOT_BEGUN = Drafting(from_draft=False, tokens_per_second=0, acceptance_length=0)


class Responding(Response):
    def __init__(self, request: GenerationRequest, exchange: Exchange, replies: Replies) -> None:
        super().__init__()
        self._streams, self._options = request.stream, request.stream_options or StreamOptions()
        self._exchange, self._replies = exchange, replies

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        reply = self._stream(send) if self._streams else self._send_whole(scope, receive, send)
        sending, leaving = asyncio.create_task(reply), asyncio.create_task(_leaves(receive))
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
            pieces += await self._exchange.next_pieces()
        # Off the loop: a long reply's log-probabilities take seconds.
        body = await asyncio.to_thread(self._whole_body, pieces)
        await Response(body, media_type="application/json")(scope, receive, send)

    def _whole_body(self, pieces: list[Piece]) -> str:
        choices = [_joined(pieces, index) for index in range(len(self._exchange.choices))]
        return self._with_usage(self._replies.whole(choices)).model_dump_json(exclude_unset=True)

    async def _stream(self, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        try:
            async with aclosing(self._events()) as events:
                async for text in events:
                    await _write(send, text)
        except ClientDisconnect:
            raise
        except Exception as error:
            await _write(send, f"data: {as_api_error(error).envelope()}\n\n", last=True)
            raise
        await _write(send, "data: [DONE]\n\n", last=True)

    async def _events(self) -> AsyncGenerator[str, None]:
        exchange, replies = self._exchange, self._replies
        drafting = _NOT_BEGUN if self._options.include_drafts else None
        for index in range(len(exchange.choices)):
            for opening in replies.opening(index):
                yield _event(opening, drafting)
        while not exchange.is_finished:
            events = (
                _event(chunk, piece.drafting)
                for piece in await exchange.next_pieces()
                for chunk in replies.chunks(piece)
            )
            yield "".join(events) or ": keep-alive\n\n"
        if self._options.include_usage:
            yield _event(self._with_usage(replies.chunk()))

    def _with_usage(self, reply: Reply) -> Reply:
        reply.usage, reply.timings = self._exchange.usage(), self._exchange.timings()
        return reply


def _joined(pieces: list[Piece], choice: int) -> Piece:
    own = [piece for piece in pieces if piece.choice == choice]
    return replace(
        own[-1],
        events=[event for piece in own for event in piece.events],
        scored=[token for piece in own for token in piece.scored],
    )


def _event(chunk: Reply, drafting: Drafting | None = None) -> str:
    if drafting:
        chunk.drafting = drafting
    return f"data: {chunk.model_dump_json(exclude_unset=True).translate(_LINE_BREAKS)}\n\n"


async def _write(send: Send, text: str, last: bool = False) -> None:
    try:
        async with asyncio.timeout(limits.STALLED_READER_SECONDS):
            await send({"type": "http.response.body", "body": text.encode(), "more_body": not last})
    except OSError:  # a timeout is one
        raise ClientDisconnect from None


async def _leaves(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
