"""Prometheus's metrics. Those that vLLM has go by its names, so that its dashboards work."""

from collections.abc import Iterable, Iterator

from prometheus_client import CollectorRegistry, Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from ..catalog import Slot
from ..pool import Pool
from .activity import Activity
from .work import Work

_BY_MODEL = ["model_name"]
# Each name's field of `Work`, and its meaning.
_COUNTERS = {
    "prompt_tokens": ("prompt_tokens", "Tokens of prompts, cached or read."),
    "prompt_tokens_cached": ("cached_tokens", "Tokens of prompts that were cached."),
    "prefix_cache_queries": ("prompt_tokens", "Tokens sought in the prefix cache."),
    "prefix_cache_hits": ("cached_tokens", "Tokens found in the prefix cache."),
    "generation_tokens": ("generated_tokens", "Tokens of replies."),
    "spec_decode_num_drafts": ("drafts", "Cycles that verified drafts."),
    "spec_decode_num_draft_tokens": ("draft_tokens", "Drafted tokens that were verified."),
    "spec_decode_num_accepted_tokens": ("accepted_tokens", "Drafted tokens that were accepted."),
}
# Fields of the pool's `Status`.
_MEMORY = {
    "active_bytes": "Memory that MLX has in use.",
    "cache_bytes": "The part of it that is the prefix cache.",
    "spare_bytes": "Freed buffers that MLX keeps to use again.",
    "peak_bytes": "The most that has been in use.",
    "budget_bytes": "The most that should be in use.",
}
_REASONS = ["stop", "length", "abort", "error"]


def registry_of(pool: Pool, activity: Activity) -> CollectorRegistry:
    registry = CollectorRegistry()
    for each in (_Readings(pool, activity), activity.first_token, activity.queue, activity.latency):
        registry.register(each)
    return registry


class _Readings(Collector):
    """What is read anew for each scrape."""

    def __init__(self, pool: Pool, activity: Activity) -> None:
        self._pool, self._activity = pool, activity

    def collect(self) -> Iterator[Metric]:
        totals, catalog = self._activity.totals(), self._pool.catalog
        used = (
            slot for slot in catalog.known if slot.name in totals or slot.served or slot.awaiting
        )
        slots = {slot.name: slot for slot in (*used, *catalog.named)}
        # A counter starts at 0, or a rate would miss the first request.
        yield from self._counters({name: totals.get(name, Work()) for name in slots})
        yield from _gauges(slots.values())
        status = self._pool.status()
        for field, meaning in _MEMORY.items():
            yield GaugeMetricFamily(f"dflash2:memory_{field}", meaning, getattr(status, field))

    def _counters(self, totals: dict[str, Work]) -> Iterator[Metric]:
        for name, (field, meaning) in _COUNTERS.items():
            counter = CounterMetricFamily(f"vllm:{name}", meaning, labels=_BY_MODEL)
            for model, work in totals.items():
                counter.add_metric([model], getattr(work, field))
            yield counter
        labels = [*_BY_MODEL, "finished_reason"]
        ended = CounterMetricFamily("vllm:request_success", "Requests that ended.", labels=labels)
        for model in totals:
            for reason in _REASONS:
                ended.add_metric([model, reason], self._activity.endings[model, reason])
        yield ended


def _gauges(slots: Iterable[Slot]) -> list[Metric]:
    running = _gauge("vllm:num_requests_running", "Replies that are being read or written.")
    waiting = _gauge("vllm:num_requests_waiting", "Those that wait for a place or their model.")
    loaded = _gauge("dflash2:model_loaded", "1 while the model is in memory.")
    for slot in slots:
        own = served.engine.status() if (served := slot.served) else None
        running.add_metric([slot.name], own.live if own else 0)
        waiting.add_metric([slot.name], slot.awaiting + (own.waiting if own else 0))
        loaded.add_metric([slot.name], 1 if own else 0)
    return [running, waiting, loaded]


def _gauge(name: str, meaning: str) -> GaugeMetricFamily:
    return GaugeMetricFamily(name, meaning, labels=_BY_MODEL)
