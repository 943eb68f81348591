"""Pieces to the wire, for `/v1/chat/completions`."""

from collections.abc import Iterator
from itertools import groupby
from secrets import token_hex

from llguidance import LLTokenizer

from dflash2_mlx.chat.events import Event, Reasoning, Text, ToolArguments, ToolCall
from dflash2_mlx.chat.reading.message import assistant_message
from dflash2_mlx.engine.job import Emitted

from ...choice import Piece
from ..choices import ChoicesReplies, ChoicesRequest, finite_logprob
from .wire import (
    Alternative,
    CallDelta,
    ChatChoice,
    ChatChunk,
    ChatCompletion,
    ChatLogprobs,
    Delta,
    DeltaChoice,
    Function,
    Message,
    TokenLogprob,
)


class ChatReplies(ChoicesReplies[DeltaChoice]):
    def __init__(
        self, model: str, request: ChoicesRequest, token_bytes: LLTokenizer | None
    ) -> None:
        """`token_bytes` is None unless log-probabilities were asked for."""
        super().__init__("chatcmpl", model, request)
        self._n, self._token_bytes = request.n or 1, token_bytes

    def _whole(self, choices: list[Piece]) -> ChatCompletion:
        return ChatCompletion(
            **self._head,
            object="chat.completion",
            choices=[
                ChatChoice(
                    index=piece.choice,
                    message=_message(piece.events),
                    logprobs=self._logprobs(piece.scored),
                    finish_reason=piece.finish_reason,
                )
                for piece in choices
            ],
        )

    def _chunk(self, *choices: DeltaChoice) -> ChatChunk:
        return ChatChunk(**self._head, object="chat.completion.chunk", choices=list(choices))

    def _first_steps(self) -> Iterator[DeltaChoice]:
        delta = Delta(role="assistant", content="")
        for index in range(self._n):
            yield DeltaChoice(index=index, delta=delta, logprobs=None, finish_reason=None)

    def _steps(self, piece: Piece) -> Iterator[DeltaChoice]:
        """One kind of delta to a step, and the finish in its own: clients read only one."""
        steps = [(delta, None) for delta in _deltas(piece.events)]
        finish = [(Delta(), piece.finish_reason)] if piece.finish_reason else []
        logprobs = self._logprobs(piece.scored) if piece.scored else None
        for delta, end in [*steps, *finish]:
            yield DeltaChoice(index=piece.choice, delta=delta, logprobs=logprobs, finish_reason=end)
            logprobs = None

    def _logprobs(self, tokens: list[Emitted]) -> ChatLogprobs | None:
        if (token_bytes := self._token_bytes) is None:
            return None
        return ChatLogprobs(content=[_scored(token_bytes, token) for token in tokens])


def _scored(token_bytes: LLTokenizer, token: Emitted) -> TokenLogprob:
    def alternative(token: int, logprob: float | None) -> Alternative:
        data = token_bytes.decode_bytes([token])
        text = data.decode(errors="backslashreplace")
        return Alternative(token=text, bytes=list(data), logprob=finite_logprob(logprob))

    others = [alternative(*other) for other in token.top_logprobs]
    return TokenLogprob(**dict(alternative(token.id, token.logprob)), top_logprobs=others)


def _message(events: list[Event]) -> Message:
    fields = assistant_message(events)
    for call in fields.get("tool_calls", ()):
        call["id"] = _call_id()
    return Message.model_validate(fields)


def _deltas(events: list[Event]) -> Iterator[Delta]:
    for _, group in groupby(events, _kind):
        run = list(group)
        text = "".join(event.text for event in run if not isinstance(event, ToolCall))
        match run[0]:
            case Reasoning():
                yield Delta(reasoning_content=text)
            case Text():
                yield Delta(content=text)
            case ToolCall(index, name):
                function = Function(name=name, arguments=text)
                call = CallDelta(index=index, id=_call_id(), type="function", function=function)
                yield Delta(tool_calls=[call])
            case ToolArguments(index):
                yield Delta(tool_calls=[CallDelta(index=index, function=Function(arguments=text))])


def _kind(event: Event) -> object:
    return event.index if isinstance(event, ToolCall | ToolArguments) else type(event)


def _call_id() -> str:
    return f"call_{token_hex(12)}"
