"""One request, in no API's terms. A dialect makes it from a body, and `planning` takes it."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BaseModel, Field

from dflash2_mlx.checks import MAX_BLOCK_SIZE
from dflash2_mlx.engine.job import Retention

from .errors import invalid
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
    exact: bool | None = Field(None, description="The same bits each time; by default with a seed")
    block_size: Annotated[int, Field(ge=1, le=MAX_BLOCK_SIZE)] | Literal["auto"] | None = None


class Weights(NamedTuple):
    """An adapter and a drafter, by the names that `mlx_lm.server` takes in a request."""

    adapters: str | None = None
    draft_model: str | None = None

    def check(self, asked: "Weights") -> None:
        """Refuses a request for others than these, the loaded ones."""
        flags = "--adapter-path", "--draft-model"
        for name, flag, own, wanted in zip(self._fields, flags, self, asked, strict=True):
            if wanted in (None, "", "default_model") or (own and _place(own) == _place(wanted)):
                continue
            raise invalid(
                name,
                f"{name} is {wanted!r:.100}, but the server has loaded {own or 'none'}. "
                f"Leave it out, or start the server with that {flag}.",
            )


def _place(name: str) -> Path:
    """Two spellings of one path are equal here. No file is looked at."""
    return Path(name).absolute()


@dataclass(frozen=True)
class Chat:
    """A conversation to answer. Its messages have the shape that chat templates take."""

    messages: list[Object]
    tools: ToolUse
    effort: str | None = None
    variables: Object = field(default_factory=dict)  # the template's; they beat the effort
    reasoning_budget: int | None = None  # tokens; -1 for any number, None for the server's default
    continues: bool = True  # whether a last message of the assistant's is one to go on with
    opens_reply: bool = True  # False ends the prompt after the last message
    unread: tuple[str, ...] = ()  # for the log: what became of the kinds that its dialect met


@dataclass(frozen=True)
class Ask:
    prompt: Chat | list[RawPrompt]  # each raw prompt gets `n` replies of its own
    tuning: Tuning
    model: str | None = None  # any text; one that names no model gets the default
    keep_seconds: float | None = None  # idle, until the model is unloaded; None for `idle-unload`
    max_tokens: int | None = None  # -1 for what the context has left; 0 to only read the prompt
    n: int = 1
    suffix: str = ""  # that follows the reply to a raw prompt
    stop: tuple[str, ...] = ()
    schema: Object | None = None  # that the answer must follow
    schema_field: str = "response_format"  # what the client calls that, for errors
    top_logprobs: int | None = None  # None for no log-probabilities at all
    streams: bool = False
    marks_drafts: bool = False  # whether a reply's pieces are split by where their tokens came from
    weights: Weights = field(default_factory=Weights)
    stored: bool | None = None  # False keeps it off the disk, unless its client opts in
    in_memory_only: bool = False  # keeps it off the disk in any case
    retention: Retention = field(default_factory=Retention)
