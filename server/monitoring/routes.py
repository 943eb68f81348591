"""`/metrics` for Prometheus, and `/status` for the page and `dflash2 status`."""

from typing import Literal

from fastapi import FastAPI, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic import BaseModel

from ..catalog import Slot
from ..pool import Pool
from ..reply import Exchange
from .activity import Activity
from .day import Today
from .metrics import registry_of
from .work import Work


class ModelInMemory(BaseModel):
    name: str
    max_context: int
    cache_bytes: int
    unloads_at: float | None  # if no request comes


class Memory(BaseModel, from_attributes=True):
    active_bytes: int
    cache_bytes: int
    spare_bytes: int
    peak_bytes: int
    budget_bytes: int


class OpenRequest(BaseModel):
    model: str
    state: Literal["waiting", "reading", "writing"]
    seconds: float  # since it joined the queue
    read_tokens: int
    tokens_to_read: int  # of its prompt, without the cached ones; 0 while it waits
    work: Work


class ServerStatus(BaseModel):
    ranks: int  # the processes that share the model; `memory` is rank 0's
    models: list[ModelInMemory]
    loading: str | None  # what is being loaded, and how far that is
    awaiting_load: int  # requests, which are not listed yet
    memory: Memory
    requests: list[OpenRequest]
    today: Today


def add_monitoring_routes(api: FastAPI, pool: Pool, activity: Activity) -> None:
    registry, catalog = registry_of(pool, activity), pool.catalog

    @api.get("/metrics", response_class=PlainTextResponse)
    async def metrics() -> Response:
        return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)

    @api.get("/status")
    async def status() -> ServerStatus:
        return ServerStatus(
            ranks=pool.ranks,
            models=list(filter(None, map(_in_memory, catalog.known))),
            loading=slot.progress if (slot := catalog.loading) else None,
            awaiting_load=sum(slot.awaiting for slot in catalog.known),
            memory=Memory.model_validate(pool.status()),
            requests=[_open_request(*each) for each in activity.open.items()],
            today=activity.day.today(),
        )


def _in_memory(slot: Slot) -> ModelInMemory | None:
    if (served := slot.served) is None:
        return None
    return ModelInMemory(
        name=slot.name,
        max_context=served.max_context,
        cache_bytes=served.engine.status().cache_bytes,
        unloads_at=None if slot.is_in_use else slot.unloads_at,
    )


def _open_request(exchange: Exchange, model: str) -> OpenRequest:
    work, (done, total) = Work.of(exchange), exchange.progress()
    return OpenRequest(
        model=model,
        state="writing" if work.generated_tokens else "reading" if total else "waiting",
        seconds=round(exchange.seconds, 1),
        read_tokens=done,
        tokens_to_read=total,
        work=work,
    )
