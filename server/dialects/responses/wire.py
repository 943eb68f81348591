"""The JSON of a response. Beside these fields, it repeats the options of its request."""

from typing import Literal

from pydantic import BaseModel, ConfigDict

from ...ask import Object
from ...usage import Timings


class InputDetails(BaseModel):
    cached_tokens: int
    cache_write_tokens: int  # always 0: caching costs nothing here


class OutputDetails(BaseModel):
    reasoning_tokens: int


class ResponseUsage(BaseModel):
    input_tokens: int
    input_tokens_details: InputDetails
    output_tokens: int
    output_tokens_details: OutputDetails
    total_tokens: int


class ModelResponse(BaseModel):
    model_config = ConfigDict(extra="allow")

    id: str
    object: Literal["response"] = "response"
    created_at: int
    model: str
    status: Literal["in_progress", "completed", "incomplete", "failed"] = "in_progress"
    output: list[Object] = []  # items of the types reasoning, message and function_call
    error: Object | None = None
    incomplete_details: Object | None = None
    usage: ResponseUsage | None = None
    timings: Timings | None = None


class DeletedResponse(BaseModel):
    id: str
    object: Literal["response"] = "response"
    deleted: bool = True


class InputTokens(BaseModel):
    object: Literal["response.input_tokens"] = "response.input_tokens"
    input_tokens: int
