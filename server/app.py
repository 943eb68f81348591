"""The HTTP application: its routes, and uvicorn."""

import asyncio
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from importlib.metadata import version

import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.responses import HTMLResponse
from starlette.exceptions import HTTPException
from starlette.types import Receive, Scope, Send

from .absent import about_absent
from .ask import Object
from .dialects.chat_completions import ChatChunk, ChatCompletion, ChatRequest
from .dialects.dialect import ErrorReply, openai_envelope
from .dialects.messages.replies import (
    AssistantMessage,
    MessagesError,
    TokenCount,
    anthropic_envelope,
)
from .dialects.messages.request import MessagesRequest
from .dialects.ollama.replies import ollama_envelope
from .dialects.responses.replies import DeletedResponse, InputTokens, ModelResponse
from .dialects.responses.request import ResponsesRequest, ResponsesTurn
from .dialects.responses.stored import Store
from .dialects.text_completions import Completion, CompletionRequest
from .dialects.tokens import (
    Detokenized,
    DetokenizeRequest,
    Tokenized,
    TokenizeRequest,
    detokenized,
    tokenized,
)
from .errors import ApiError, unsupported
from .http.guards import Access, Granting, Guarded
from .http.listening import base_url, listen
from .http.log import Logged
from .intake import Intake
from .model_routes import add_model_routes
from .monitoring.activity import Activity
from .monitoring.routes import add_monitoring_routes
from .ollama_routes import OLLAMA, add_ollama_routes
from .openapi import Document
from .page import page
from .pool import Pool
from .served import Served

_MESSAGES = "/v1/messages"

_SHUTDOWN_SECONDS = 2  # for the last events of open streams
# Longer than clients keep an idle connection, or they would reuse one just as it closes.
_IDLE_CONNECTION_SECONDS = 120


class App:
    """The HTTP application. All but the page answer 503 until the default model has loaded."""

    def __init__(self, pool: Pool, access: Access) -> None:
        self._pool, self._routes = pool, _routes(pool)
        self._layers = Granting(Logged(Guarded(self._route, access), _envelope), access)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._layers(scope, receive, send)

    async def _route(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"] != "/":  # the page says what is not ready
            self._pool.check_ready()
        await self._routes(scope, receive, send)


def _envelope(path: str, error: ApiError) -> str:
    if path.startswith(OLLAMA):
        return ollama_envelope(error)
    return anthropic_envelope(error) if path.startswith(_MESSAGES) else openai_envelope(error)


def _routes(pool: Pool) -> FastAPI:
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
    activity = Activity()
    intake = Intake(pool, activity)
    _add_choices_routes(api, intake, document)
    _add_responses_routes(api, intake, document)
    _add_messages_routes(api, intake, document)
    add_ollama_routes(api, pool, intake, document)
    _add_token_routes(api, intake, document)
    add_model_routes(api, pool, document)
    add_monitoring_routes(api, pool, activity)
    api.get("/", response_class=HTMLResponse)(page)
    api.head("/", include_in_schema=False)(page)  # how Ollama's clients look for a server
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


def _add_token_routes(api: FastAPI, intake: Intake, document: Document) -> None:
    @api.post("/tokenize", **document.route(TokenizeRequest, Tokenized))
    async def tokenize(http: Request) -> Response:
        body = await intake.work(http, TokenizeRequest.parse, tokenized)
        return Response(body, media_type="application/json")

    @api.post("/detokenize", **document.route(DetokenizeRequest, Detokenized))
    async def detokenize(http: Request) -> Detokenized:
        return await intake.work(http, DetokenizeRequest.parse, detokenized)


async def _pass_on(http: Request, error: Exception) -> Response:
    """Passes an error on to `Logged`, in place of the framework's own error pages."""
    if not isinstance(error, HTTPException):
        raise error
    code = "method_not_allowed" if error.status_code == 405 else "not_found"
    refusal = ApiError(error.status_code, code, about_absent(http.method, http.scope["path"]))
    refusal.headers.update(error.headers or {})
    raise refusal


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
    app = App(Pool.of(served), access or Access())
    with listener or listen("127.0.0.1", 0) as bound, answering(app, bound):
        yield base_url(bound)
