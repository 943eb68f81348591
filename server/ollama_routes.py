"""The routes of Ollama's API."""

import asyncio
from functools import partial

from fastapi import FastAPI, Request, Response
from pydantic import BaseModel

from . import limits
from .ask import Object
from .dialects.dialect import JSON_LINES
from .dialects.fields import validated
from .dialects.ollama.cards import Processes, Shown, ShowRequest, Tags, process, shown, tag
from .dialects.ollama.replies import ChatLine, GenerateLine, OllamaError, Said
from .dialects.ollama.request import GenerateRequest, OllamaChatRequest, OllamaRequest
from .http.body import parse_object, read_body
from .intake import Intake
from .openapi import Document
from .pool import Pool

OLLAMA = "/api/"
_VERSION = "0.14.0"  # Ollama's and not ours, as clients refuse a server that seems too old


class Version(BaseModel):
    version: str


class _NothingToAnswer(Exception):
    """Takes a request with no prompt out of the intake, which would load a model that is to go."""

    def __init__(self, request: OllamaRequest) -> None:
        self.request = request


def add_ollama_routes(api: FastAPI, pool: Pool, intake: Intake, document: Document) -> None:
    route = partial(document.route, error=OllamaError, stream_type=JSON_LINES)

    async def answer(http: Request, kind: type[OllamaChatRequest | GenerateRequest]) -> Response:
        def dialect(body: Object) -> OllamaChatRequest | GenerateRequest:
            if (request := kind.parse(body)).is_empty:
                raise _NothingToAnswer(request)
            return request

        try:
            return await intake.answer(http, dialect)
        except _NothingToAnswer as nothing:
            request = nothing.request
        with intake.admission():
            return await _load_or_unload(pool, request)

    @api.post("/api/chat", **route(OllamaChatRequest, ChatLine))
    async def ollama_chat(http: Request) -> Response:
        """With no messages it loads the model, or with a `keep_alive` of 0 unloads it."""
        return await answer(http, OllamaChatRequest)

    @api.post("/api/generate", **route(GenerateRequest, GenerateLine))
    async def ollama_generate(http: Request) -> Response:
        """With no prompt it loads the model, or with a `keep_alive` of 0 unloads it."""
        return await answer(http, GenerateRequest)

    _add_listing_routes(api, pool, intake, document)


def _add_listing_routes(api: FastAPI, pool: Pool, intake: Intake, document: Document) -> None:
    catalog, errors = pool.catalog, document.errors(OllamaError)

    @api.head("/api/tags", include_in_schema=False)
    @api.get("/api/tags", responses=errors)
    async def ollama_tags() -> Tags:
        return await asyncio.to_thread(lambda: Tags(models=list(map(tag, catalog.slots()))))

    @api.get("/api/ps", responses=errors)
    async def ollama_ps() -> Processes:
        return await asyncio.to_thread(lambda: Processes(models=list(map(process, catalog.loaded))))

    @api.post("/api/show", **document.route(ShowRequest, Shown, error=OllamaError))
    async def ollama_show(http: Request) -> Shown:
        """Describes the model that would answer under this name, without loading it."""

        def describe(pieces: list[bytes]) -> Shown:
            request = validated(ShowRequest, parse_object(b"".join(pieces)))
            return shown(catalog.find(request.model or request.name))

        with intake.admission():
            return await asyncio.to_thread(describe, await read_body(http, limits.BODY_BYTES))

    @api.head("/api/version", include_in_schema=False)
    @api.get("/api/version", responses=errors)
    async def ollama_version() -> Version:
        return Version(version=_VERSION)


async def _load_or_unload(pool: Pool, request: OllamaRequest) -> Response:
    slot = await asyncio.to_thread(pool.catalog.find, request.model)
    if request.keep_seconds == 0:
        await pool.unload(slot)
        reason = "unload"
    else:
        async with pool.using(slot, request.keep_seconds):
            reason = "load"
    line = request.line.of(Said(), model=slot.name, done=True, done_reason=reason)
    return Response(line.written(), media_type="application/json")
