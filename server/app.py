"""The routes."""

from importlib.metadata import version
from pathlib import Path

from fastapi import FastAPI, Request, Response
from fastapi.responses import HTMLResponse
from starlette.exceptions import HTTPException
from starlette.types import Receive, Scope, Send

from .chat_plan import plan_chat
from .completion_plan import plan_completion
from .errors import ApiError
from .guards import Access, Granting, Guarded
from .intake import Intake
from .log import Logged
from .openapi import ERRORS, complete_document, generating
from .requests import ChatRequest, CompletionRequest
from .served import Served
from .wire import ChatCompletion, Completion, Health, ModelCard, ModelList

_PAGE = Path(__file__).with_name("page.html")
_PAGE_HEADERS = {"Content-Security-Policy": "frame-ancestors 'none'"}


class App:
    """The HTTP application.

    Answers 503 until it is given a model, and whenever that model's engine is not running.
    """

    def __init__(self, access: Access) -> None:
        self._loaded: tuple[Served, FastAPI] | None = None
        self._layers = Granting(Logged(Guarded(self._route, access)), access)

    def serve(self, served: Served) -> None:
        self._loaded = served, _routes(served)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._layers(scope, receive, send)

    async def _route(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._loaded is None:
            raise ApiError(503, "loading", "The model is still loading. Try again shortly.")
        served, routes = self._loaded
        if not served.engine.is_running:
            raise ApiError(503, "not_running", "The engine is not running. See the server's log.")
        await routes(scope, receive, send)


def _routes(served: Served) -> FastAPI:
    api = FastAPI(
        title="dflash2",
        version=version("dflash2-mlx"),
        docs_url=None,  # these two pages load scripts from elsewhere
        redoc_url=None,
        redirect_slashes=False,
        responses=ERRORS,
    )
    api.add_exception_handler(HTTPException, _pass_on)
    api.add_exception_handler(Exception, _pass_on)
    intake = Intake()

    @api.post("/v1/chat/completions", **generating(ChatRequest, ChatCompletion))
    async def chat_completions(http: Request) -> Response:
        return await intake.answer(served, http, ChatRequest, plan_chat)

    @api.post("/v1/completions", **generating(CompletionRequest, Completion))
    async def completions(http: Request) -> Response:
        return await intake.answer(served, http, CompletionRequest, plan_completion)

    @api.get("/v1/models")
    async def models() -> ModelList:
        return ModelList(object="list", data=[served.card])

    @api.get("/v1/models/{name:path}")
    async def model(name: str) -> ModelCard:
        """Describes the loaded model, whatever name is asked for."""
        return served.card

    @api.get("/health")
    async def health() -> Health:
        return Health(status="ok", **served.engine.status()._asdict())

    @api.get("/", response_class=HTMLResponse)
    async def page() -> HTMLResponse:
        return HTMLResponse(_PAGE.read_bytes(), headers=_PAGE_HEADERS)

    complete_document(api)
    return api


async def _pass_on(http: Request, error: Exception) -> Response:
    """Passes an error on to `Logged`, in place of the framework's own error pages."""
    if not isinstance(error, HTTPException):
        raise error
    code = "method_not_allowed" if error.status_code == 405 else "not_found"
    refusal = ApiError(
        error.status_code,
        code,
        f"There is no {http.method} {http.scope['path']:.100}. The base URL ends in /v1, "
        "and the routes are POST /chat/completions, POST /completions and GET /models.",
    )
    refusal.headers.update(error.headers or {})
    raise refusal
