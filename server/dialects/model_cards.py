"""OpenAI's `/v1/models`, with the fields that Anthropic's SDK needs too."""

from datetime import UTC, datetime
from typing import Literal

from pydantic import BaseModel

from ..served import Served


class ModelCard(BaseModel):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    max_context: int
    # The same number, under the names that clients look for.
    context_length: int
    max_model_len: int
    reasoning_efforts: list[str]  # those that the model's template tells apart, lowest first
    default_reasoning_effort: str | None  # None for the template's own
    may_draft: bool  # whether a request can have drafts
    drafts: bool  # whether one has them if it names no block_size
    reads_images: bool
    calls_tools: bool
    learned_gain: float | None  # with --learn: tokens a cycle, over the stock drafter's
    # Anthropic's fields.
    type: Literal["model"]
    display_name: str
    created_at: datetime
    lifecycle: Literal["active"]
    max_input_tokens: int
    max_tokens: int


class ModelList(BaseModel):
    object: Literal["list"]
    data: list[ModelCard]


def model_card(served: Served) -> ModelCard:
    learning = served.engine.status().learning
    return ModelCard(
        id=served.name,
        object="model",
        created=served.created,
        owned_by="dflash2",
        max_context=served.max_context,
        context_length=served.max_context,
        max_model_len=served.max_context,
        reasoning_efforts=served.template.effort.distinct,
        default_reasoning_effort=served.template.variables.get("reasoning_effort"),
        may_draft=served.may_draft,
        drafts=served.may_draft and served.defaults.settings.block_size != 1,
        reads_images=served.template.image_fault is None,
        calls_tools=served.format.tools_fault is None,
        learned_gain=learning.gain if learning else None,
        type="model",
        display_name=served.name,
        created_at=datetime.fromtimestamp(served.created, UTC),
        lifecycle="active",
        max_input_tokens=served.max_context,
        max_tokens=served.max_context,
    )
