"""Every failure as an HTTP status, a code and a message. A dialect puts them in its envelope."""

from dflash2_mlx.chat.length import PromptTooLong
from dflash2_mlx.engine.job import Busy, Stopping
from dflash2_mlx.errors import DFlashError, RankFailure, UnusableMedia
from dflash2_mlx.system.gpu_errors import GpuError

from . import limits

_LONGEST_MESSAGE = 1000  # a message may quote the request


class ApiError(Exception):
    def __init__(self, status: int, code: str, message: str, param: str | None = None) -> None:
        super().__init__(_sendable(message))
        self.status, self.code, self.param = status, code, param and _sendable(param)
        self.headers: dict[str, str] = {}
        if status in (429, 503):
            self.headers["Retry-After"] = str(limits.RETRY_AFTER_SECONDS)
        if status == 401:
            self.headers["WWW-Authenticate"] = "Bearer"


class TooLong(ApiError):
    """A prompt that the context cannot hold. Unless `is_exact`, it has `tokens` or more."""

    def __init__(self, tokens: int, max_context: int, is_exact: bool = True) -> None:
        count = tokens if is_exact else f"at least {tokens}"
        # Agents match the first sentence, and then shorten their history by themselves.
        super().__init__(
            400,
            "context_length_exceeded",
            f"This model's maximum context length is {max_context} tokens, reply included. "
            f"The prompt has {count} tokens, which exceeds the context window. Shorten it.",
        )
        self.tokens, self.max_context = tokens, max_context


class BadMedia(ApiError):
    def __init__(self, error: UnusableMedia) -> None:
        super().__init__(400, "invalid_value", str(error))
        self.media = error.media


def invalid(param: str | None, message: str) -> ApiError:
    return ApiError(400, "invalid_value", message, param)


def unsupported(param: str, remedy: str) -> ApiError:
    return ApiError(400, "unsupported_parameter", f"{param} is not supported. {remedy}", param)


def as_api_error(error: BaseException) -> ApiError:
    match error:
        case ApiError():
            return error
        case PromptTooLong():
            return TooLong(error.tokens, error.max_context, error.is_exact)
        case UnusableMedia():
            return BadMedia(error)
        case DFlashError():
            return invalid(None, str(error))
        case Busy():
            remedy = "Try again shortly, or raise the server's --max-waiting."
            return ApiError(429, "queue_full", f"Too many requests are waiting. {remedy}")
        case GpuError():
            return ApiError(503, "gpu_error", str(error))
        case RankFailure():
            return ApiError(503, "rank_failed", str(error))
        case Stopping():
            return ApiError(503, "shutting_down", "The server is shutting down.")
    message = f"The request failed with {type(error).__name__}. The server's log has the details."
    return ApiError(500, "internal_error", message)


def _sendable(text: str) -> str:
    return text[:_LONGEST_MESSAGE].encode(errors="backslashreplace").decode()
