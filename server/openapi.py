"""What FastAPI cannot learn from the routes, which read their own bodies and send their own."""

from typing import Any

from fastapi import FastAPI
from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

from .requests import ChatRequest, CompletionRequest
from .responding import STREAM_TYPE
from .wire import ChatChunk, Completion, ErrorReply

_REFERENCE = "#/components/schemas/{model}"

ERRORS: dict[int | str, dict[str, Any]] = {
    status: {
        "description": meaning,
        "content": {
            "application/json": {"schema": {"$ref": _REFERENCE.format(model="ErrorReply")}}
        },
    }
    for status, meaning in [("4XX", "Refused"), ("5XX", "Not ready, or a fault of the server's")]
}


def generating(request: type[BaseModel], reply: type[BaseModel]) -> dict[str, Any]:
    """Arguments for a route's decorator."""
    chunk = Completion if reply is Completion else ChatChunk
    body = {"schema": {"$ref": _REFERENCE.format(model=request.__name__)}}
    streamed = f"With `stream`, each event's data is a {chunk.__name__}, an ErrorReply or [DONE]"
    return {
        "responses": {200: {"model": reply, "description": streamed, "content": {STREAM_TYPE: {}}}},
        "openapi_extra": {"requestBody": {"required": True, "content": {"application/json": body}}},
    }


def complete_document(api: FastAPI) -> None:
    generate = api.openapi

    def document() -> dict[str, Any]:
        models = (ChatRequest, CompletionRequest, ChatChunk, ErrorReply)
        _, found = models_json_schema([(m, "validation") for m in models], ref_template=_REFERENCE)
        whole = generate()
        components = whole["components"]
        components["schemas"] |= found["$defs"]
        components["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
        return whole | {"security": [{}, {"key": []}]}  # needed only with --api-key

    api.openapi = document  # type: ignore[method-assign]
