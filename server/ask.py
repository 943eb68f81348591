"""One request, in no API's terms. A dialect makes it from a body, and `planning` takes it."""

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

from dflash2_mlx.checks import MAX_BLOCK_SIZE
from dflash2_mlx.engine.retention import Retention

from .tool_use import ToolUse

Object = dict[str, Any]
RawPrompt = str | list[int]
_Penalty = Annotated[float, Field(ge=-2, le=2)]
_Window = Annotated[int, Field(ge=0, le=2**31 - 1, description="Tokens; 0 for all")]
_Bias = Annotated[dict[int, Annotated[float, Field(ge=-100, le=100)]], Field(fail_fast=True)]


class Tuning(BaseModel):
    """How tokens are chosen. Every route takes these fields; None leaves the server's default."""

    temperature: float | None = Field(None, ge=0, le=100)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1)
    min_p: float | None = Field(None, ge=0, le=1)
    presence_penalty: _Penalty | None = None
    frequency_penalty: _Penalty | None = None
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    repetition_context_size: _Window | None = None
    presence_context_size: _Window | None = None
    frequency_context_size: _Window | None = None
    xtc_probability: float | None = Field(None, ge=0, le=1)
    xtc_threshold: float | None = Field(None, ge=0, le=0.5)
    logit_bias: _Bias | None = None
    seed: int | None = None
    block_size: Annotated[int, Field(ge=1, le=MAX_BLOCK_SIZE)] | Literal["auto"] | None = None


@dataclass(frozen=True)
class Chat:
    """A conversation to answer. Its messages have the shape that chat templates take."""

    messages: list[Object]
    tools: ToolUse
    effort: str | None = None
    variables: Object = field(default_factory=dict)  # the template's; they beat the effort
    reasoning_budget: int | None = None  # tokens; -1 for any number, None for the server's default
    continues: bool = True  # whether a last message of the assistant's is one to go on with
    unread: tuple[str, ...] = ()  # for the log: what became of the kinds that its dialect met


@dataclass(frozen=True)
class Ask:
    prompt: Chat | list[RawPrompt]  # each raw prompt gets `n` replies of its own
    tuning: Tuning
    max_tokens: int | None = None  # -1 for what the context has left; 0 to only read the prompt
    n: int = 1
    stop: tuple[str, ...] = ()
    schema: Object | None = None  # that the answer must follow
    schema_field: str = "response_format"  # what the client calls that, for errors
    top_logprobs: int | None = None  # None for no log-probabilities at all
    streams: bool = False
    marks_drafts: bool = False  # whether a reply's pieces are split by where their tokens came from
    stored: bool | None = None  # False keeps it off the disk, unless its client opts in
    in_memory_only: bool = False  # keeps it off the disk in any case
    retention: Retention = field(default_factory=Retention)
