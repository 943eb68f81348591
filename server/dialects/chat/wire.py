"""The JSON of a chat's reply. A field that was not set is left out."""

from typing import Literal

from pydantic import BaseModel

from ...choice import FinishReason
from ..choices import Reply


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


class ChatCompletion(Reply):
    object: Literal["chat.completion"]
    choices: list[ChatChoice]


class ChatChunk(Reply):
    object: Literal["chat.completion.chunk"]
    choices: list[DeltaChoice]
