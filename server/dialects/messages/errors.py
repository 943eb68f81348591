"""Anthropic's envelope for an error."""

from typing import Literal

from pydantic import BaseModel

from ...errors import ApiError, BadMedia, TooLong

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}
# Claude Code keeps a refused turn, and joins the next question to it. On these words it takes the
# attachment out and tries again.
_OPENINGS = {"image": "Could not process image.", "file": "Could not process PDF."}


class MessagesErrorDetail(BaseModel):
    type: str
    message: str
    details: dict[Literal["error_code"], str]


class MessagesError(BaseModel):
    type: Literal["error"] = "error"
    error: MessagesErrorDetail


def detail(error: ApiError) -> MessagesErrorDetail:
    message = str(error)
    if isinstance(error, TooLong):  # Claude Code matches these words, and then compacts
        message = f"prompt is too long: {error.tokens} tokens > {error.max_context - 1} maximum"
    elif isinstance(error, BadMedia) and error.media in _OPENINGS:
        message = f"{_OPENINGS[error.media]} {message}"
    kind = _TYPES.get(error.status, "invalid_request_error")
    return MessagesErrorDetail(type=kind, message=message, details={"error_code": error.code})


def envelope(error: ApiError) -> str:
    return MessagesError(error=detail(error)).model_dump_json()
