"""Models as `/api/tags`, `/api/ps` and `/api/show` describe them.

No model is loaded for it, but the disk is asked, so this belongs off the event loop.
"""

from datetime import UTC, datetime
from hashlib import sha256
from typing import Literal

from pydantic import BaseModel, Field

from dflash2_mlx.config import SMALL_MODEL

from ...ask import Object
from ...catalog import Slot
from ...outline import Outline, outline_of

Capability = Literal["completion", "tools", "thinking", "vision", "insert"]
_NEVER = datetime(2300, 1, 1, tzinfo=UTC)  # Ollama too names a far date


class Details(BaseModel):
    parent_model: str = ""
    format: str = "safetensors"
    family: str
    families: list[str]
    parameter_size: str = ""
    quantization_level: str


class Tag(BaseModel):
    name: str
    model: str
    modified_at: datetime
    size: int = Field(description="Of its files, in bytes")
    digest: str = Field(description="Of its name")
    details: Details
    capabilities: list[Capability]


class Tags(BaseModel):
    models: list[Tag]


class Process(Tag):
    size_vram: int
    expires_at: datetime
    context_length: int | None


class Processes(BaseModel):
    models: list[Process]


class ShowRequest(BaseModel):
    model: str | None = None
    name: str | None = Field(None, description="The older `model`")


class Shown(BaseModel):
    modified_at: datetime
    details: Details
    capabilities: list[Capability]
    model_info: Object
    parameters: str
    template: str
    modelfile: str = ""


def tag(slot: Slot) -> Tag:
    return _tag(slot, _outline(slot))


def process(slot: Slot) -> Process:
    outline, unloads_at = _outline(slot), slot.unloads_at
    return Process(
        **dict(_tag(slot, outline)),
        size_vram=outline.size,  # or clients would say that it runs on the CPU
        expires_at=_NEVER if unloads_at is None else datetime.fromtimestamp(unloads_at, UTC),
        context_length=outline.max_context,
    )


def shown(slot: Slot) -> Shown:
    outline = _outline(slot)
    family, context, listed = outline.family, outline.max_context, _tag(slot, outline)
    info: Object = {"general.architecture": family, "general.basename": slot.name}
    # Some clients look for these variables in the template, and not at the capabilities.
    takes = {".Messages": True, ".Tools": outline.calls_tools, ".Suffix": outline.fills_in}
    return Shown(
        modified_at=listed.modified_at,
        details=listed.details,
        capabilities=listed.capabilities,
        model_info=info | ({f"{family}.context_length": context} if context else {}),
        parameters=f"num_ctx {context}" if context else "",
        template="{{/* The model's own, with " + " ".join(filter(takes.get, takes)) + " */}}",
    )


def _outline(slot: Slot) -> Outline:
    outline = outline_of(slot.config.model or SMALL_MODEL, slot.config.chat_template)
    if known := slot.abilities:
        return outline._replace(
            max_context=known.max_context,
            calls_tools=known.calls_tools,
            reasons=known.reasons,
            reads_images=known.reads_images,
            fills_in=known.fills_in,
        )
    planned = slot.capacity.max_context if slot.capacity else slot.config.max_context
    return outline._replace(
        max_context=planned or outline.max_context,
        reads_images=outline.reads_images and slot.config.max_image_pixels != 0,
    )


def _tag(slot: Slot, outline: Outline) -> Tag:
    has: dict[Capability, bool] = {
        "completion": True,
        "tools": outline.calls_tools,
        "thinking": outline.reasons,
        "vision": outline.reads_images,
        "insert": outline.fills_in,
    }
    level = f"{outline.bits}bit" if outline.bits else "unquantized"
    return Tag(
        name=slot.name,
        model=slot.name,
        modified_at=datetime.fromtimestamp(outline.modified or slot.created, UTC),
        size=outline.size,
        digest=sha256(slot.name.encode()).hexdigest(),
        details=Details(family=outline.family, families=[outline.family], quantization_level=level),
        capabilities=[name for name in has if has[name]],
    )
