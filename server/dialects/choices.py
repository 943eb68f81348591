"""What OpenAI's two older APIs share: their options, and replies made of `choices`."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from secrets import token_hex
from time import time
from typing import Annotated, ClassVar, Generic, Literal, TypeVar

from pydantic import BaseModel, Field

from .. import limits
from ..ask import Ask, Chat, Object, RawPrompt
from ..errors import ApiError, invalid, unsupported
from ..reply import DraftMark, Piece, Timings, Totals
from .dialect import EVENT_STREAM, data_event, openai_envelope
from .fields import Body, Refusals, Stop, Stops

TopLogprobs = Annotated[int, Field(ge=0, le=limits.TOP_LOGPROBS)]
_TokenLimit = Annotated[int, Field(ge=-1, description="-1 for what the context has left")]
_Choice = TypeVar("_Choice")

_TEXT_ONLY = "This server writes text only."
_NOT_BEGUN = DraftMark(from_draft=False, tokens_per_second=0, acceptance_length=0)
_LOWEST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON cannot hold


class StreamOptions(BaseModel):
    include_usage: bool | None = None
    include_drafts: bool | None = None


class JsonSchema(BaseModel):
    definition: Object | None = Field(None, alias="schema")


class ResponseFormat(JsonSchema):
    """The form that the answer must take.

    llama.cpp's clients put a `schema` here, beside the type `json_object`.
    """

    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    def answer_schema(self) -> Object | None:
        if self.type == "text":
            return None
        holder = self if self.type == "json_object" else self.json_schema
        if holder is None:
            message = "A response_format of json_schema needs `json_schema`."
            raise invalid("response_format", message)
        return {"type": "object"} if holder.definition is None else holder.definition


class ChoicesRequest(Body):
    stop: Stop | Stops | None = None
    n: int | None = Field(None, ge=1, le=limits.N)
    max_tokens: _TokenLimit | None = None
    max_completion_tokens: _TokenLimit | None = None
    response_format: ResponseFormat | None = None
    stream_options: StreamOptions | None = None
    refusals: ClassVar[Refusals] = {
        "audio": ([], _TEXT_ONLY),
        "modalities": ([[], ["text"]], _TEXT_ONLY),
        "functions": ([[]], "Send them as `tools`."),
        "function_call": (["none"], "Use `tools` and `tool_choice`."),
        "web_search_options": ([], "Give the model a search tool instead."),
        "moderation": ([], "Leave it out."),
    }

    def _ask(
        self, prompt: Chat | list[RawPrompt], top_logprobs: int | None, suffix: str = ""
    ) -> Ask:
        if self.sent.get("best_of") not in (None, 1, self.n):
            raise unsupported("best_of", "Ask for `n` choices with `logprobs`, and pick one.")
        if (self.sent.get("stream_options") or {}).get("include_obfuscation"):
            raise unsupported("stream_options.include_obfuscation", "Leave it out.")
        stop = [self.stop] if isinstance(self.stop, str) else self.stop or []
        options = self.stream_options or StreamOptions()
        return self.ask_for(
            prompt,
            max_tokens=self._limit(),
            n=self.n or 1,
            suffix=suffix,
            stop=tuple(stop),
            schema=self.response_format.answer_schema() if self.response_format else None,
            top_logprobs=top_logprobs,
            marks_drafts=bool(self.stream and options.include_drafts),
        )

    def _limit(self) -> int | None:
        name = "max_tokens" if self.max_completion_tokens is None else "max_completion_tokens"
        if (limit := getattr(self, name)) == 0:
            raise invalid(name, f"{name} must be at least 1, or -1 for no limit.")
        return limit


class PromptDetails(BaseModel):
    cached_tokens: int


class CompletionDetails(BaseModel):
    reasoning_tokens: int
    accepted_prediction_tokens: int
    rejected_prediction_tokens: int


class Usage(BaseModel):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptDetails
    completion_tokens_details: CompletionDetails


class Reply(BaseModel):
    """A whole reply, or a chunk of one. A field that was not set is left out."""

    id: str
    created: int
    model: str
    usage: Usage | None = None
    timings: Timings | None = None
    drafting: DraftMark | None = None


class ChoicesReplies(ABC, Generic[_Choice]):
    """The frame of a reply. `_Choice` is the type of one choice in a chunk."""

    stream_type = EVENT_STREAM

    def __init__(self, id_prefix: str, model: str, request: ChoicesRequest) -> None:
        self._head: Object = {
            "id": f"{id_prefix}-{token_hex(12)}",
            "created": int(time()),
            "model": model,
        }
        self._options = request.stream_options or StreamOptions()

    @abstractmethod
    def _whole(self, choices: list[Piece]) -> Reply: ...

    @abstractmethod
    def _chunk(self, *choices: _Choice) -> Reply: ...

    @abstractmethod
    def _first_steps(self) -> Iterator[_Choice]: ...

    @abstractmethod
    def _steps(self, piece: Piece) -> Iterator[_Choice]:
        """Each gets a chunk of its own."""

    def whole(self, choices: list[Piece], totals: Totals) -> str:
        return _with_totals(self._whole(choices), totals)

    def opening(self, totals: Totals) -> str:
        drafting = _NOT_BEGUN if self._options.include_drafts else None
        return "".join(self._event(step, drafting) for step in self._first_steps())

    def events(self, piece: Piece) -> str:
        return "".join(self._event(step, piece.drafting) for step in self._steps(piece))

    def sign_of_life(self) -> str:
        return ": keep-alive\n\n"

    def closing(self, totals: Totals) -> str:
        if self._options.include_usage:
            return data_event(_with_totals(self._chunk(), totals)) + data_event("[DONE]")
        return data_event("[DONE]")

    def failure(self, error: ApiError) -> str:
        return data_event(openai_envelope(error))

    def _event(self, step: _Choice, drafting: DraftMark | None) -> str:
        chunk = self._chunk(step)
        if drafting:
            chunk.drafting = drafting
        return data_event(chunk.model_dump_json(exclude_unset=True))


def finite_logprob(logprob: float | None) -> float:
    return logprob if logprob is not None and logprob > _LOWEST_LOGPROB else _LOWEST_LOGPROB


def _with_totals(reply: Reply, totals: Totals) -> str:
    counts, reply.timings = totals
    reply.usage = Usage(
        prompt_tokens=counts.prompt,
        completion_tokens=counts.written,
        total_tokens=counts.prompt + counts.written,
        prompt_tokens_details=PromptDetails(cached_tokens=counts.cached),
        completion_tokens_details=CompletionDetails(
            reasoning_tokens=counts.reasoning,
            accepted_prediction_tokens=counts.accepted,
            rejected_prediction_tokens=counts.rejected,
        ),
    )
    return reply.model_dump_json(exclude_unset=True)
