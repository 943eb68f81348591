"""The JSON that the server sends. A field that was not set is left out."""

from typing import Literal

from pydantic import BaseModel

FinishReason = Literal["stop", "length", "tool_calls"]


class ErrorDetail(BaseModel):
    message: str
    type: str
    param: str | None
    code: str


class ErrorReply(BaseModel):
    error: ErrorDetail


class Health(BaseModel):
    status: Literal["ok"]
    live: int
    waiting: int
    cache_bytes: int
    active_bytes: int


class ModelCard(BaseModel):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    max_context: int
    # The same number, under the names that clients look for.
    context_length: int
    max_model_len: int


class ModelList(BaseModel):
    object: Literal["list"]
    data: list[ModelCard]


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


class Timings(BaseModel):
    queue_seconds: float
    prompt_seconds: float
    generation_seconds: float
    tokens_per_second: float
    acceptance_length: float


class Drafting(BaseModel):
    from_draft: bool
    tokens_per_second: float
    acceptance_length: float


class Alternative(BaseModel):
    token: str
    bytes: list[int]
    logprob: float


class TokenLogprob(Alternative):
    top_logprobs: list[Alternative]


class ChatLogprobs(BaseModel):
    content: list[TokenLogprob]


class Function(BaseModel):
    name: str = ""
    arguments: str


class Call(BaseModel):
    id: str
    type: Literal["function"]
    function: Function


class Message(BaseModel):
    role: Literal["assistant"]
    content: str | None
    reasoning_content: str = ""
    tool_calls: list[Call] = []


class ChatChoice(BaseModel):
    index: int
    message: Message
    logprobs: ChatLogprobs | None
    finish_reason: FinishReason | None


class CallDelta(BaseModel):
    index: int
    id: str = ""
    type: Literal["function"] = "function"
    function: Function


class Delta(BaseModel):
    role: Literal["assistant"] = "assistant"
    content: str = ""
    reasoning_content: str = ""
    tool_calls: list[CallDelta] = []


class DeltaChoice(BaseModel):
    index: int
    delta: Delta
    logprobs: ChatLogprobs | None
    finish_reason: FinishReason | None


class TextLogprobs(BaseModel):
    tokens: list[str]
    token_logprobs: list[float]
    top_logprobs: list[dict[str, float]]
    text_offset: list[int]


class TextChoice(BaseModel):
    index: int
    text: str
    logprobs: TextLogprobs | None
    finish_reason: FinishReason | None


class Reply(BaseModel):
    id: str
    created: int
    model: str
    usage: Usage | None = None
    timings: Timings | None = None
    drafting: Drafting | None = None


class ChatCompletion(Reply):
    object: Literal["chat.completion"]
    choices: list[ChatChoice]


class ChatChunk(Reply):
    object: Literal["chat.completion.chunk"]
    choices: list[DeltaChoice]


class Completion(Reply):
    object: Literal["text_completion"]
    choices: list[TextChoice]
