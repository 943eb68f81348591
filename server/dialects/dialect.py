"""What the server needs of an API, and the events and errors that several APIs write alike."""

from collections.abc import Callable
from typing import Any, Protocol

from pydantic import BaseModel
from pydantic_core import to_json

from ..ask import Ask, Object
from ..errors import ApiError
from ..reply import Piece, Totals
from ..served import Served

EVENT_STREAM, JSON_LINES = "text/event-stream", "application/x-ndjson"
# JSON allows these raw, but clients that read with `splitlines` would cut an event at them.
_LINE_BREAKS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    429: "rate_limit_error",
    500: "server_error",
    503: "server_error",
}


class Replies(Protocol):
    """Writes one request's reply: `whole`, or else as a stream, with the other methods."""

    stream_type: str

    def whole(self, choices: list[Piece], totals: Totals) -> str:
        """The body, from one piece for each choice."""

    def opening(self, totals: Totals) -> str: ...

    def events(self, piece: Piece) -> str: ...

    def sign_of_life(self) -> str:
        """What keeps this API's clients waiting, while a prompt is queued or being read."""

    def closing(self, totals: Totals) -> str: ...

    def failure(self, error: ApiError) -> str:
        """In place of `closing`."""


class Translation(Protocol):
    """One request, as its API understands it."""

    def ask(self) -> Ask: ...

    def replies(self, served: Served) -> Replies:
        """Called once the ask has been planned, off the event loop."""


# Takes a request's body, or raises `ApiError`.
Dialect = Callable[[Object], Translation]


def json_line(json: str) -> str:
    return json.translate(_LINE_BREAKS) + "\n"


def data_event(json: str) -> str:
    return f"data: {json_line(json)}\n"


def named_event(kind: str, **fields: Any) -> str:
    return f"event: {kind}\n" + data_event(to_json({"type": kind, **fields}).decode())


class ErrorDetail(BaseModel):
    message: str
    type: str
    param: str | None
    code: str


class ErrorReply(BaseModel):
    error: ErrorDetail


def openai_envelope(error: ApiError) -> str:
    kind = _TYPES.get(error.status, "invalid_request_error")
    detail = ErrorDetail(message=str(error), type=kind, param=error.param, code=error.code)
    return ErrorReply(error=detail).model_dump_json()
