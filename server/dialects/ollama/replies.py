"""Pieces and errors to Ollama's wire: one JSON object, or a stream with one on each line."""

from abc import abstractmethod
from datetime import UTC, datetime
from secrets import token_hex
from time import perf_counter
from typing import Literal, Self

from llguidance import LLTokenizer
from pydantic import BaseModel, Field

from dflash2_mlx.engine.job import Emitted

from ...ask import Object
from ...errors import ApiError
from ...reply import Piece, Timings, Totals
from ..chat_completions import TokenLogprob, token_logprob
from ..dialect import JSON_LINES, json_line
from ..passages import Passage, PassageReplies


class CalledFunction(BaseModel):
    index: int
    name: str
    arguments: Object


class OllamaCall(BaseModel):
    id: str
    function: CalledFunction


class Said(BaseModel):
    role: Literal["assistant"] = "assistant"
    content: str = ""
    thinking: str | None = None
    tool_calls: list[OllamaCall] | None = None


class Line(BaseModel):
    """A whole reply, or a line of a stream. Times are in nanoseconds."""

    model: str
    created_at: datetime = Field(default_factory=lambda: datetime.now(UTC))
    done: bool = False
    done_reason: Literal["stop", "length", "load", "unload"] | None = None
    logprobs: list[TokenLogprob] | None = None
    total_duration: int | None = None
    load_duration: int | None = None
    prompt_eval_count: int | None = None
    prompt_eval_cached_count: int | None = None
    prompt_eval_duration: int | None = None
    eval_count: int | None = None
    eval_duration: int | None = None
    timings: Timings | None = None

    @classmethod
    @abstractmethod
    def of(cls, said: Said, **fields: object) -> Self: ...

    def written(self) -> str:
        return json_line(self.model_dump_json(exclude_none=True))


class ChatLine(Line):
    message: Said

    @classmethod
    def of(cls, said: Said, **fields: object) -> Self:
        return cls.model_validate(fields | {"message": said})


class GenerateLine(Line):
    response: str
    thinking: str | None = None

    @classmethod
    def of(cls, said: Said, **fields: object) -> Self:
        return cls.model_validate(fields | {"response": said.content, "thinking": said.thinking})


class OllamaReplies(PassageReplies):
    stream_type = JSON_LINES

    def __init__(
        self, line: type[Line], model: str, arrived_at: float, token_bytes: LLTokenizer | None
    ) -> None:
        """`token_bytes` is None unless log-probabilities were asked for."""
        super().__init__()
        self._line, self._model, self._token_bytes = line, model, token_bytes
        self._arrived_at, self._ready_at, self._key = arrived_at, perf_counter(), token_hex(6)
        self._scored: list[Emitted] = []  # that no line has had yet

    def whole(self, choices: list[Piece], totals: Totals) -> str:
        super().events(choices[0])
        self._scored = choices[0].scored  # only now, or a line that is not sent would take them
        return self._body(totals)

    def opening(self, totals: Totals) -> str:
        return ""

    def events(self, piece: Piece) -> str:
        self._scored += piece.scored
        return super().events(piece)

    def sign_of_life(self) -> str:
        """An empty piece of text. Clients parse every line, so there can be no comment or blank."""
        return self._line.of(Said(), model=self._model).written()

    def closing(self, totals: Totals) -> str:
        return self._written(Said(), **self._ending(totals))

    def failure(self, error: ApiError) -> str:
        return json_line(ollama_envelope(error))

    def _opened(self, passage: Passage) -> str:
        return ""

    def _added(self, passage: Passage, text: str) -> str:
        if passage.kind == "call":
            return ""
        return self._written(Said(content=text) if passage.kind == "text" else Said(thinking=text))

    def _closed(self, passage: Passage) -> str:
        if passage.kind != "call":
            return ""
        return self._written(Said(tool_calls=[self._call(passage)]))

    def _body(self, totals: Totals) -> str:
        def text(kind: str) -> str:
            return "".join(passage.text for passage in self._passages if passage.kind == kind)

        calls = [self._call(passage) for passage in self._passages if passage.kind == "call"]
        said = Said(
            content=text("text"), thinking=text("reasoning") or None, tool_calls=calls or None
        )
        return self._written(said, **self._ending(totals))

    def _call(self, passage: Passage) -> OllamaCall:
        index = sum(earlier.kind == "call" for earlier in self._passages[: passage.index])
        function = CalledFunction(index=index, name=passage.name, arguments=passage.arguments)
        return OllamaCall(id=f"call_{self._key}_{index}", function=function)

    def _ending(self, totals: Totals) -> Object:
        counts, timings = totals
        assert self._finish and timings
        return {
            "done": True,
            "done_reason": "length" if self._finish.finish_reason == "length" else "stop",
            "total_duration": _nanoseconds(perf_counter() - self._arrived_at),
            "load_duration": _nanoseconds(self._ready_at - self._arrived_at),
            "prompt_eval_count": counts.prompt,
            "prompt_eval_cached_count": counts.cached,
            "prompt_eval_duration": _nanoseconds(timings.prompt_seconds),
            "eval_count": counts.written,
            "eval_duration": _nanoseconds(timings.generation_seconds),
            "timings": timings,
        }

    def _written(self, said: Said, **fields: object) -> str:
        scored, self._scored = self._scored, []
        if scored and self._token_bytes:
            fields["logprobs"] = [token_logprob(self._token_bytes, token) for token in scored]
        return self._line.of(said, model=self._model, **fields).written()


def _nanoseconds(seconds: float) -> int:
    """Never 0, as clients divide by it."""
    return max(round(seconds * 1e9), 1)


class OllamaError(BaseModel):
    error: str


def ollama_envelope(error: ApiError) -> str:
    return OllamaError(error=str(error)).model_dump_json()
