"""The routes about the server's models: listing them, unloading them, and their health."""

import asyncio
from typing import Literal

from fastapi import FastAPI, Request
from pydantic import BaseModel

from . import limits
from .dialects.fields import validated
from .dialects.model_cards import ModelCard, ModelList, model_card
from .errors import ApiError
from .http.body import parse_object, read_body
from .openapi import Document
from .pool import Pool


class Learning(BaseModel, from_attributes=True):
    gain: float
    replies: int
    steps: int
    held_bytes: int
    has_stopped: bool


class Health(BaseModel):
    status: Literal["ok"]
    ranks: int  # the processes that share the model; the memory below is rank 0's
    live: int
    waiting: int
    cache_bytes: int
    active_bytes: int
    spare_bytes: int
    peak_bytes: int
    budget_bytes: int
    learning: Learning | None  # None without --learn


class UnloadRequest(BaseModel):
    model: str | None = None  # None for all


class Unloaded(BaseModel):
    unloaded: list[str]


def add_model_routes(api: FastAPI, pool: Pool, document: Document) -> None:
    catalog = pool.catalog

    @api.get("/v1/models")
    async def models() -> ModelList:
        slots = await asyncio.to_thread(catalog.slots)
        return ModelList(object="list", data=[model_card(slot, catalog) for slot in slots])

    @api.get("/v1/models/{name:path}")
    async def model(name: str, http: Request) -> ModelCard:
        """Describes the model that would answer under this name. `?load=true` loads it first."""
        slot = await asyncio.to_thread(catalog.find, name)
        if http.query_params.get("load") != "true":
            return model_card(slot, catalog)
        async with pool.using(slot):
            return model_card(slot, catalog)

    @api.post("/unload", **document.route(UnloadRequest, Unloaded))
    async def unload(http: Request) -> Unloaded:
        """Answers once the model, or every model, has finished its replies and gone."""
        body = b"".join(await read_body(http, limits.BODY_BYTES)) or b"{}"
        name = validated(UnloadRequest, await asyncio.to_thread(parse_object, body)).model
        slots = catalog.loaded
        if name is not None:
            if (slot := await asyncio.to_thread(catalog.named_so, name)) is None:
                message = f"There is no model {name!r:.100}. /v1/models lists them."
                raise ApiError(404, "model_not_found", message, "model")
            slots = [slot]
        have_left = await asyncio.gather(*map(pool.unload, slots))
        return Unloaded(unloaded=[s.name for s, left in zip(slots, have_left, strict=True) if left])

    @api.get("/health")
    async def health() -> Health:
        return Health(status="ok", ranks=pool.ranks, **pool.status()._asdict())
