"""What FastAPI cannot learn from the routes, which read their own bodies and send their own."""

from typing import Any

from fastapi import FastAPI
from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

from .dialects.dialect import EVENT_STREAM, ErrorReply

_REFERENCE = "#/components/schemas/{model}"
_FAILURES = {"4XX": "Refused", "5XX": "Not ready, or a fault of the server's"}
_KEYS = {
    "key": {"type": "http", "scheme": "bearer"},
    "x-api-key": {"type": "apiKey", "in": "header", "name": "x-api-key"},
}

_Model = type[BaseModel]


class Document:
    """Gives the arguments of routes' decorators, and gathers the schemas that those refer to."""

    def __init__(self) -> None:
        self._models: dict[_Model, None] = {}

    def errors(self, envelope: _Model) -> dict[int | str, dict[str, Any]]:
        content = self._content(envelope)
        return {code: {"description": why, "content": content} for code, why in _FAILURES.items()}

    def route(
        self,
        request: _Model,
        reply: _Model,
        chunk: _Model | None = None,
        error: _Model = ErrorReply,
        stream_type: str = EVENT_STREAM,
    ) -> dict[str, Any]:
        """`chunk` is the data of a streamed event, where all have one type."""
        success: dict[str, Any] = {"model": reply, "content": {stream_type: {}}}
        if chunk:
            self._models[chunk] = None
            events = f"a {chunk.__name__}, an {error.__name__} or [DONE]"
            success["description"] = f"With `stream`, each event's data is {events}"
        body = {"required": True, "content": self._content(request)}
        return {
            "responses": {200: success, **self.errors(error)},
            "openapi_extra": {"requestBody": body},
        }

    def complete(self, api: FastAPI) -> None:
        generate = api.openapi

        def document() -> dict[str, Any]:
            _, found = models_json_schema(
                [(model, "validation") for model in self._models], ref_template=_REFERENCE
            )
            whole = generate()
            whole["components"]["schemas"] |= found["$defs"]
            whole["components"]["securitySchemes"] = _KEYS
            # A key is needed only with --api-key.
            return whole | {"security": [{}, *({name: []} for name in _KEYS)]}

        api.openapi = document  # type: ignore[method-assign]

    def _content(self, model: _Model) -> dict[str, Any]:
        self._models[model] = None
        return {"application/json": {"schema": {"$ref": _REFERENCE.format(model=model.__name__)}}}
