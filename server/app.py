"""The HTTP application: its routes, a request's way to the engine's queue, and uvicorn."""

import asyncio
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Literal, TypeVar

import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.responses import HTMLResponse
from pydantic import BaseModel
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from dflash2_mlx.chat.template import ChatPrompt
from dflash2_mlx.engine.job import Busy

from . import limits
from .ask import Ask, Chat, Object
from .dialects.chat_completions import ChatChunk, ChatCompletion, ChatRequest
from .dialects.dialect import Dialect, ErrorReply, Replies, openai_envelope
from .dialects.messages.replies import (
    AssistantMessage,
    MessagesError,
    TokenCount,
    anthropic_envelope,
)
from .dialects.messages.request import MessagesRequest
from .dialects.model_cards import ModelCard, ModelList, model_card
from .dialects.responses.replies import DeletedResponse, InputTokens, ModelResponse
from .dialects.responses.request import ResponsesRequest, ResponsesTurn
from .dialects.responses.stored import Store
from .dialects.text_completions import Completion, CompletionRequest
from .errors import ApiError, invalid, unsupported
from .http.body import parse_object, read_body
from .http.guards import Access, Granting, Guarded
from .http.listening import base_url, listen
from .http.log import Logged, note
from .http.responding import Responding, leaves
from .jobs import CheckWanted, count_tokens, plan
from .openapi import Document
from .reply import Choice, Exchange
from .served import Served

_MESSAGES = "/v1/messages"
_PAGE = Path(__file__).with_name("page.html")
_PAGE_HEADERS = {"Content-Security-Policy": "frame-ancestors 'none'"}

_Prepared = TypeVar("_Prepared")
_EXPLAINED_IMAGES = 3
_NOTED_KINDS = 10
_SAVE_HEADER = "X-Dflash2-Save-Prompts"

_SHUTDOWN_SECONDS = 2  # for the last events of open streams
# Longer than clients keep an idle connection, or they would reuse one just as it closes.
_IDLE_CONNECTION_SECONDS = 120


class Learning(BaseModel, from_attributes=True):
    gain: float
    replies: int
    steps: int
    held_bytes: int
    has_stopped: bool


class Health(BaseModel):
    status: Literal["ok"]
    live: int
    waiting: int
    cache_bytes: int
    active_bytes: int
    spare_bytes: int
    peak_bytes: int
    budget_bytes: int
    learning: Learning | None  # None without --learn


class App:
    """The HTTP application.

    All but the page answer 503 until there is a model, and whenever its engine is not running.
    """

    def __init__(self, access: Access) -> None:
        self._loaded: tuple[Served, FastAPI] | None = None
        self._layers = Granting(Logged(Guarded(self._route, access), _envelope), access)

    def serve(self, served: Served) -> None:
        self._loaded = served, _routes(served)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._layers(scope, receive, send)

    async def _route(self, scope: Scope, receive: Receive, send: Send) -> None:
        if (scope["method"], scope["path"]) == ("GET", "/"):  # the page says what is not ready
            await _page()(scope, receive, send)
            return
        if self._loaded is None:
            raise ApiError(503, "loading", "The model is still loading. Try again shortly.")
        served, routes = self._loaded
        if not served.engine.is_running:
            raise ApiError(503, "not_running", "The engine is not running. See the server's log.")
        await routes(scope, receive, send)


class Intake:
    """From a request's first byte to the engine's queue. Only so many are at this stage at once."""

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


def _envelope(path: str, error: ApiError) -> str:
    return anthropic_envelope(error) if path.startswith(_MESSAGES) else openai_envelope(error)


def _routes(served: Served) -> FastAPI:
    document = Document()
    api = FastAPI(
        title="dflash2",
        version=version("dflash2-mlx"),
        docs_url=None,  # these two pages load scripts from elsewhere
        redoc_url=None,
        redirect_slashes=False,
        responses=document.errors(ErrorReply),
    )
    api.add_exception_handler(HTTPException, _pass_on)
    api.add_exception_handler(Exception, _pass_on)
    intake = Intake(served)
    _add_choices_routes(api, intake, document)
    _add_responses_routes(api, intake, document)
    _add_messages_routes(api, intake, document)
    _add_status_routes(api, served)
    document.complete(api)
    return api


def _add_choices_routes(api: FastAPI, intake: Intake, document: Document) -> None:
    @api.post("/v1/chat/completions", **document.route(ChatRequest, ChatCompletion, ChatChunk))
    async def chat_completions(http: Request) -> Response:
        return await intake.answer(http, ChatRequest.parse)

    @api.post("/v1/completions", **document.route(CompletionRequest, Completion, Completion))
    async def completions(http: Request) -> Response:
        return await intake.answer(http, CompletionRequest.parse)


def _add_responses_routes(api: FastAPI, intake: Intake, document: Document) -> None:
    store = Store()

    def dialect(body: Object) -> ResponsesTurn:
        return ResponsesTurn(store, ResponsesRequest.parse(body))

    @api.post("/v1/responses", **document.route(ResponsesRequest, ModelResponse))
    async def responses(http: Request) -> Response:
        return await intake.answer(http, dialect)

    @api.post("/v1/responses/input_tokens", **document.route(ResponsesRequest, InputTokens))
    async def input_tokens(http: Request) -> InputTokens:
        return InputTokens(input_tokens=await intake.count(http, dialect))

    @api.get("/v1/responses/{response_id}", response_model=ModelResponse)
    async def stored_response(response_id: str, http: Request) -> Response:
        if http.query_params.get("stream", "false") != "false":
            raise unsupported("stream", "A stored response comes whole. Leave it out.")
        return Response(store.response(response_id), media_type="application/json")

    @api.delete("/v1/responses/{response_id}")
    async def delete_response(response_id: str) -> DeletedResponse:
        await asyncio.to_thread(store.delete, response_id)
        return DeletedResponse(id=response_id)


def _add_messages_routes(api: FastAPI, intake: Intake, document: Document) -> None:
    route = partial(document.route, MessagesRequest, error=MessagesError)

    @api.post(_MESSAGES, **route(AssistantMessage))
    async def messages(http: Request) -> Response:
        return await intake.answer(http, MessagesRequest.parse)

    @api.post(f"{_MESSAGES}/count_tokens", **route(TokenCount))
    async def count_tokens(http: Request) -> TokenCount:
        return TokenCount(input_tokens=await intake.count(http, MessagesRequest.parse))


def _add_status_routes(api: FastAPI, served: Served) -> None:
    @api.get("/v1/models")
    async def models() -> ModelList:
        return ModelList(object="list", data=[model_card(served)])

    @api.get("/v1/models/{name:path}")
    async def model(name: str) -> ModelCard:
        """Describes the loaded model, whatever name is asked for."""
        return model_card(served)

    @api.get("/health")
    async def health() -> Health:
        return Health(status="ok", **served.engine.status()._asdict())

    @api.get("/", response_class=HTMLResponse)
    async def page() -> HTMLResponse:
        return _page()


def _page() -> HTMLResponse:
    return HTMLResponse(_PAGE.read_bytes(), headers=_PAGE_HEADERS)


async def _pass_on(http: Request, error: Exception) -> Response:
    """Passes an error on to `Logged`, in place of the framework's own error pages."""
    if not isinstance(error, HTTPException):
        raise error
    code = "method_not_allowed" if error.status_code == 405 else "not_found"
    refusal = ApiError(
        error.status_code,
        code,
        f"There is no {http.method} {http.scope['path']:.100}. The base URL ends in /v1 for "
        "OpenAI's clients, and before it for Anthropic's. /openapi.json lists the routes.",
    )
    refusal.headers.update(error.headers or {})
    raise refusal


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


@contextmanager
def answering(app: App, listener: socket.socket) -> Iterator[None]:
    """Runs uvicorn on a thread of its own, which leaves the calling thread to MLX."""
    config = uvicorn.Config(
        app,
        interface="asgi3",
        lifespan="off",
        ws="none",
        log_config=None,
        log_level="critical",  # the app logs each request and each failure itself
        access_log=False,
        proxy_headers=False,
        timeout_keep_alive=_IDLE_CONNECTION_SECONDS,
        timeout_graceful_shutdown=_SHUTDOWN_SECONDS,
    )
    server = uvicorn.Server(config)
    thread = threading.Thread(target=server.run, args=([listener],), name="http", daemon=True)
    thread.start()
    try:
        yield
    finally:
        server.should_exit = True
        thread.join(2 * _SHUTDOWN_SECONDS)


@contextmanager
def serve_in_background(
    served: Served, listener: socket.socket | None = None, access: Access | None = None
) -> Iterator[str]:
    """Answers requests on another thread.

    Gives the base URL, by default on a free port. The caller runs and stops the engine.
    """
    app = App(access or Access())
    app.serve(served)
    with listener or listen("127.0.0.1", 0) as bound, answering(app, bound):
        yield base_url(bound)
