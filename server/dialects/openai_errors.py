"""The envelope that all of OpenAI's APIs put an error in."""

from pydantic import BaseModel

from ..errors import ApiError

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    429: "rate_limit_error",
    500: "server_error",
    503: "server_error",
}


class ErrorDetail(BaseModel):
    message: str
    type: str
    param: str | None
    code: str


class ErrorReply(BaseModel):
    error: ErrorDetail


def envelope(error: ApiError) -> str:
    kind = _TYPES.get(error.status, "invalid_request_error")
    detail = ErrorDetail(message=str(error), type=kind, param=error.param, code=error.code)
    return ErrorReply(error=detail).model_dump_json()
