"""Pieces and errors to the wire, for `/v1/messages`."""

from secrets import token_hex
from typing import Literal

from pydantic import BaseModel

from ...ask import Object
from ...errors import ApiError, BadMedia, TooLong
from ...reply import Counts, Timings, Totals
from ..dialect import named_event
from ..passages import Passage, PassageKind, PassageReplies

StopReason = Literal[
    "end_turn", "max_tokens", "model_context_window_exceeded", "stop_sequence", "tool_use"
]

# For each kind of passage: the type of its deltas, and their field.
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}
# Some clients drop thinking that has no signature. It is never checked.
_SIGNATURE = "dflash2"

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


class MessageUsage(BaseModel):
    input_tokens: int  # without those from the cache
    cache_read_input_tokens: int
    cache_creation_input_tokens: int = 0
    output_tokens: int
    output_tokens_details: dict[Literal["thinking_tokens"], int]


class AssistantMessage(BaseModel):
    id: str
    type: Literal["message"] = "message"
    role: Literal["assistant"] = "assistant"
    model: str
    content: list[Object] = []  # blocks of the types thinking, text and tool_use
    stop_reason: StopReason | None = None
    stop_sequence: str | None = None
    usage: MessageUsage
    timings: Timings | None = None


class TokenCount(BaseModel):
    input_tokens: int


class MessageReplies(PassageReplies):
    def __init__(self, model: str, first: PassageKind, max_context: int) -> None:
        """`first` is the kind of passage that the reply is expected to begin with."""
        super().__init__()
        self._key, self._model, self._first = token_hex(12), model, first
        self._max_context = max_context

    def opening(self, totals: Totals) -> str:
        return named_event("message_start", message=self._message(totals))

    def sign_of_life(self) -> str:
        """Claude Code leaves after ten minutes of pings. Only a delta, even empty, holds it."""
        begun = "" if self._passages else self._begin(self._first)
        return begun + self._added(self._passages[-1], "")

    def closing(self, totals: Totals) -> str:
        fields = {"delta": self._ending(totals.counts), "usage": _usage(totals.counts)}
        ended = named_event("message_delta", **fields, timings=totals.timings)
        return ended + named_event("message_stop")

    def failure(self, error: ApiError) -> str:
        return named_event("error", error=detail(error))

    def _body(self, totals: Totals) -> str:
        fields = self._ending(totals.counts) | {"content": list(map(self._block, self._passages))}
        return self._message(totals).model_copy(update=fields).model_dump_json()

    def _opened(self, passage: Passage) -> str:
        block = self._block(passage)
        return named_event("content_block_start", index=passage.index, content_block=block)

    def _added(self, passage: Passage, text: str) -> str:
        return _delta(passage, *_DELTAS[passage.kind], text)

    def _closed(self, passage: Passage) -> str:
        stop = named_event("content_block_stop", index=passage.index)
        if passage.kind == "reasoning":
            return _delta(passage, "signature_delta", "signature", _SIGNATURE) + stop
        return stop

    def _message(self, totals: Totals) -> AssistantMessage:
        usage = _usage(totals.counts)
        return AssistantMessage(
            id=f"msg_{self._key}", model=self._model, usage=usage, timings=totals.timings
        )

    def _block(self, passage: Passage) -> Object:
        text = passage.text
        if passage.kind == "reasoning":
            return {"type": "thinking", "thinking": text, "signature": _SIGNATURE if text else ""}
        if passage.kind == "text":
            return {"type": "text", "text": text}
        call_id = f"toolu_{self._key}_{passage.index}"
        return {"type": "tool_use", "id": call_id, "name": passage.name, "input": passage.arguments}

    def _ending(self, counts: Counts) -> Object:
        assert self._finish is not None
        matched = None
        if self._finish.finish_reason == "length":
            is_full = counts.prompt + counts.written == self._max_context
            reason = "model_context_window_exceeded" if is_full else "max_tokens"
        elif self._finish.finish_reason == "tool_calls":
            reason = "tool_use"
        else:
            matched = self._finish.stop_string
            reason = "end_turn" if matched is None else "stop_sequence"
        return {"stop_reason": reason, "stop_sequence": matched}


def _delta(passage: Passage, kind: str, field: str, text: str) -> str:
    delta = {"type": kind, field: text}
    return named_event("content_block_delta", index=passage.index, delta=delta)


def _usage(counts: Counts) -> MessageUsage:
    return MessageUsage(
        input_tokens=counts.prompt - counts.cached,
        cache_read_input_tokens=counts.cached,
        output_tokens=counts.written,
        output_tokens_details={"thinking_tokens": counts.reasoning},
    )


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


def anthropic_envelope(error: ApiError) -> str:
    return MessagesError(error=detail(error)).model_dump_json()
