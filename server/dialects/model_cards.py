"""OpenAI's `/v1/models`, with the fields that Anthropic's SDK needs too."""

from datetime import UTC, datetime
from typing import Any, Literal

from pydantic import BaseModel

from ..catalog import Catalog, Slot
from ..served import Abilities


class ModelCard(BaseModel):
    """What only a load shows is null until the model has been loaded once."""

    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    loaded: bool
    fits_beside: list[str] | None  # the models that it can stay loaded with, as far as is known
    max_context: int | None
    # The same number, under the names that clients look for.
    context_length: int | None
    max_model_len: int | None
    reasoning_efforts: list[str] | None
    default_reasoning_effort: str | None
    may_draft: bool | None
    drafts: bool | None
    reads_images: bool | None
    calls_tools: bool | None
    learned_gain: float | None  # with --learn: tokens a cycle, over the stock drafter's
    # Anthropic's fields.
    type: Literal["model"]
    display_name: str
    created_at: datetime
    lifecycle: Literal["active"]
    max_input_tokens: int | None
    max_tokens: int | None


class ModelList(BaseModel):
    object: Literal["list"]
    data: list[ModelCard]


def model_card(slot: Slot, catalog: Catalog) -> ModelCard:
    served, abilities, beside = slot.served, slot.abilities, catalog.fitting_beside(slot)
    learning = served.engine.status().learning if served else None
    known: dict[str, Any] = abilities._asdict() if abilities else dict.fromkeys(Abilities._fields)
    context = known["max_context"]
    return ModelCard(
        id=slot.name,
        object="model",
        created=slot.created,
        owned_by="dflash2",
        loaded=served is not None,
        fits_beside=None if beside is None else [other.name for other in beside],
        **known,
        context_length=context,
        max_model_len=context,
        learned_gain=learning.gain if learning else None,
        type="model",
        display_name=slot.name,
        created_at=datetime.fromtimestamp(slot.created, UTC),
        lifecycle="active",
        max_input_tokens=context,
        max_tokens=context,
    )
