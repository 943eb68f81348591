"""Every failure as an HTTP status and OpenAI's envelope."""

from fastapi import Response

from dflash2_mlx.engine.job import Busy, Stopping
from dflash2_mlx.errors import DFlashError

from . import limits
from .wire import ErrorDetail, ErrorReply

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    429: "rate_limit_error",
    500: "server_error",
    503: "server_error",
}
_LONGEST_MESSAGE = 1000  # a message may quote the request


class ApiError(Exception):
    def __init__(self, status: int, code: str, message: str, param: str | None = None) -> None:
        super().__init__(_sendable(message))
        self.status, self.code, self.param = status, code, param and _sendable(param)
        self.headers: dict[str, str] = {}

    def envelope(self) -> str:
        kind = _TYPES.get(self.status, "invalid_request_error")
        detail = ErrorDetail(message=str(self), type=kind, param=self.param, code=self.code)
        return ErrorReply(error=detail).model_dump_json()

    def response(self) -> Response:
        response = Response(self.envelope(), self.status, self.headers, "application/json")
        if self.status in (429, 503):
            response.headers["Retry-After"] = str(limits.RETRY_AFTER_SECONDS)
        if self.status == 401:
            response.headers["WWW-Authenticate"] = "Bearer"
        return response


def invalid(param: str | None, message: str) -> ApiError:
    return ApiError(400, "invalid_value", message, param)


def unsupported(param: str, remedy: str) -> ApiError:
    return ApiError(400, "unsupported_parameter", f"{param} is not supported. {remedy}", param)


def as_api_error(error: BaseException) -> ApiError:
    match error:
        case ApiError():
            return error
        case DFlashError():
            return invalid(None, str(error))
        case Busy():
            remedy = "Try again shortly, or raise the server's --max-waiting."
            return ApiError(429, "queue_full", f"Too many requests are waiting. {remedy}")
        case Stopping():
            return ApiError(503, "shutting_down", "The server is shutting down.")
    message = f"The request failed with {type(error).__name__}. The server's log has the details."
    return ApiError(500, "internal_error", message)


def _sendable(text: str) -> str:
    return text[:_LONGEST_MESSAGE].encode(errors="backslashreplace").decode()
