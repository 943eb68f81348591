"""Pieces to the wire, for `/v1/chat/completions`."""

from collections.abc import Iterator
from itertools import groupby
from secrets import token_hex
from time import time

from llguidance import LLTokenizer

from dflash2_mlx.chat.events import Event, Reasoning, Text, ToolArguments, ToolCall
from dflash2_mlx.chat.reading.message import assistant_message
from dflash2_mlx.engine.job import Emitted

from .choice import Piece
from .logprobs import chat_logprobs
from .wire import (
    CallDelta,
    ChatChoice,
    ChatChunk,
    ChatCompletion,
    ChatLogprobs,
    Delta,
    DeltaChoice,
    Function,
    Message,
)


class ChatReplies:
    def __init__(self, model: str, token_bytes: LLTokenizer | None) -> None:
        """`token_bytes` is None unless log-probabilities were asked for."""
        self._id, self._created, self._model = f"chatcmpl-{token_hex(12)}", int(time()), model
        self._token_bytes = token_bytes

    def whole(self, choices: list[Piece]) -> ChatCompletion:
        return ChatCompletion(
            id=self._id,
            object="chat.completion",
            created=self._created,
            model=self._model,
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

    def opening(self, choice: int) -> Iterator[ChatChunk]:
        delta = Delta(role="assistant", content="")
        yield self.chunk(DeltaChoice(index=choice, delta=delta, logprobs=None, finish_reason=None))

    def chunks(self, piece: Piece) -> Iterator[ChatChunk]:
        """A piece of a reply as streamed chunks.

        One kind of delta to a chunk, and the finish in its own: clients read only one.
        """
        steps = [(delta, None) for delta in _deltas(piece.events)]
        finish = [(Delta(), piece.finish_reason)] if piece.finish_reason else []
        logprobs = self._logprobs(piece.scored) if piece.scored else None
        for delta, reason in [*steps, *finish]:
            yield self.chunk(
                DeltaChoice(
                    index=piece.choice, delta=delta, logprobs=logprobs, finish_reason=reason
                )
            )
            logprobs = None

    def chunk(self, *choices: DeltaChoice) -> ChatChunk:
        return ChatChunk(
            id=self._id,
            object="chat.completion.chunk",
            created=self._created,
            model=self._model,
            choices=list(choices),
        )

    def _logprobs(self, tokens: list[Emitted]) -> ChatLogprobs | None:
        return None if self._token_bytes is None else chat_logprobs(self._token_bytes, tokens)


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
