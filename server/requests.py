"""The JSON that clients send. A null is a field left out, and unknown fields are accepted."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, Field, PrivateAttr, StrictInt, ValidationError

from dflash2_mlx.chat.effort import EFFORTS
from dflash2_mlx.checks import MAX_BLOCK_SIZE

from . import limits
from .errors import invalid

Object = dict[str, Any]
Stop = Annotated[str, Field(max_length=limits.STOP_LENGTH)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
TokenLimit = Annotated[int, Field(ge=-1, description="-1 for what the context has left")]
TokenIds = Annotated[list[Annotated[StrictInt, Field(ge=0)]], Field(fail_fast=True)]
Bias = Annotated[dict[int, Annotated[float, Field(ge=-100, le=100)]], Field(fail_fast=True)]
TopLogprobs = Annotated[int, Field(ge=0, le=limits.TOP_LOGPROBS)]
Effort = Annotated[str, Field(json_schema_extra={"enum": list(EFFORTS)})]  # the template checks it
FalseIsNull = BeforeValidator(lambda value: None if value is False else value)  # and not 0


class StreamOptions(BaseModel):
    include_usage: bool | None = None
    include_drafts: bool | None = None


class JsonSchema(BaseModel):
    definition: Object | None = Field(None, alias="schema")


class ResponseFormat(JsonSchema):
    """llama.cpp's clients put a `schema` here, beside the type `json_object`."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class SentMessage(BaseModel):
    role: str = Field(examples=["system", "developer", "user", "assistant", "tool"])
    content: str | Annotated[list[Object | str], Field(fail_fast=True)] | None = None
    reasoning_content: str | None = None
    tool_calls: Annotated[list[Object], Field(fail_fast=True)] | None = None


class FunctionDefinition(BaseModel):
    name: str = Field(min_length=1, max_length=256)
    description: str | None = None
    parameters: Object | None = None


class Tool(BaseModel):
    type: Literal["function"] | None = None
    function: FunctionDefinition


class AllowedTools(BaseModel):
    mode: Literal["auto", "required"]
    tools: list[Tool] = Field(min_length=1, max_length=limits.TOOLS)


class AllowedToolsChoice(BaseModel):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


class ReasoningOptions(BaseModel):
    effort: Effort | None = None
    enabled: bool | None = None


class GenerationRequest(BaseModel):
    model: str | None = Field(None, description="Any name is served by the loaded model")
    temperature: float | None = Field(None, ge=0, le=100)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1)
    min_p: float | None = Field(None, ge=0, le=1)
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    logit_bias: Bias | None = None
    seed: int | None = None
    stop: Stop | Annotated[list[Stop], Field(max_length=limits.STOP_STRINGS)] | None = None
    n: int | None = Field(None, ge=1, le=limits.N)
    max_tokens: TokenLimit | None = None
    max_completion_tokens: TokenLimit | None = None
    block_size: Annotated[int, Field(ge=1, le=MAX_BLOCK_SIZE)] | Literal["auto"] | None = None
    response_format: ResponseFormat | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    _sent: Object = PrivateAttr()

    @classmethod
    def parse(cls, sent: Object) -> Self:
        try:
            request = cls.model_validate(sent)
        except ValidationError as error:
            raise invalid(*_explain(error, sent)) from None
        request._sent = sent
        return request

    @property
    def sent(self) -> Object:
        """Untouched. Templates print tools whole, so their keys and the order matter."""
        return self._sent

    @property
    def marks_drafts(self) -> bool:
        return bool(self.stream and self.stream_options and self.stream_options.include_drafts)

    @property
    def stop_strings(self) -> list[str]:
        return list(filter(None, [self.stop] if isinstance(self.stop, str) else self.stop or []))


class ChatRequest(GenerationRequest):
    messages: list[SentMessage] = Field(min_length=1, max_length=limits.MESSAGES, fail_fast=True)
    tools: Annotated[list[Tool], Field(max_length=limits.TOOLS)] | None = None
    tool_choice: Literal["none", "auto", "required"] | Tool | AllowedToolsChoice | None = None
    parallel_tool_calls: bool | None = None
    logprobs: bool | None = None
    top_logprobs: TopLogprobs | None = None
    reasoning_effort: Effort | None = None
    reasoning: ReasoningOptions | None = None
    enable_thinking: bool | None = None
    chat_template_kwargs: Object | None = None
    continue_final_message: bool | None = None
    add_generation_prompt: bool | None = None


class CompletionRequest(GenerationRequest):
    prompt: (
        str
        | TokenIds
        | Annotated[list[str], Field(max_length=limits.PROMPTS)]
        | Annotated[list[TokenIds], Field(max_length=limits.PROMPTS)]
    )
    echo: bool | None = None
    logprobs: Annotated[TopLogprobs | None, FalseIsNull] = None


def _explain(error: ValidationError, sent: Object) -> tuple[str, str]:
    """The first bad field, and its faults: a union gives one for each of its members."""
    faults = error.errors(include_url=False, include_input=False)
    field = faults[0]["loc"][0]
    found = [(_path(fault, sent), _reason(fault)) for fault in faults if fault["loc"][0] == field]
    path = max((path for path, _ in found), key=len)
    reasons = dict.fromkeys(reason for other, reason in found if other == path)
    return path, f"{path}: {', or: '.join(reasons)}."


def _reason(fault: Any) -> str:
    """In JSON's terms, and without the names of our classes."""
    return re.sub(r"a valid dictionary( or instance of \w+)?", "an object", fault["msg"])


def _path(fault: Any, value: Any) -> str:
    """Such as `messages[2].content`, without the names of union members that pydantic adds."""
    path = ""
    for step in fault["loc"]:
        if isinstance(value, list) and isinstance(step, int):
            path, value = f"{path}[{step}]", value[step]
        elif isinstance(value, dict) and step in value:
            path, value = f"{path}.{step}", value[step]
    if fault["type"] == "missing":
        path += f".{fault['loc'][-1]}"
    return path.removeprefix(".")
