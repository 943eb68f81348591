"""The one place that hears of every reply. Only the event loop uses it.

It reads the tallies that replies keep anyway, so the engine's thread does nothing for it.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

from prometheus_client import Histogram
from starlette.requests import ClientDisconnect

from ..reply import Exchange
from .day import Day
from .work import Work

_SECONDS = [0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 80, 160, 320, 640, 2560]


class Activity:
    def __init__(self) -> None:
        self.day = Day()
        self.open: dict[Exchange, str] = {}  # with its model's name
        self.endings: Counter[tuple[str, str]] = Counter()  # by model and vLLM's reason
        self.first_token = _histogram("time_to_first_token", "From the queue to the first token.")
        self.queue = _histogram("request_queue_time", "In the queue.")
        self.latency = _histogram("e2e_request_latency", "From the queue to the reply's end.")
        self._ended: dict[str, Work] = defaultdict(Work)

    @contextmanager
    def following(self, model: str, exchange: Exchange) -> Iterator[None]:
        """Counts the reply that is sent in the block, however that ends."""
        self.open[exchange], reason = model, "error"
        try:
            yield
            is_cut_off = any(choice.finish_reason == "length" for choice in exchange.choices)
            reason = "length" if is_cut_off else "stop"
        except ClientDisconnect:
            reason = "abort"
            raise
        finally:
            del self.open[exchange]
            self._record(model, exchange, reason)

    def totals(self) -> dict[str, Work]:
        """Each model's work since the start. Open replies count, or rates would come in bursts."""
        totals = defaultdict(Work, self._ended)
        for exchange, model in self.open.items():
            totals[model] += Work.of(exchange)
        return totals

    def _record(self, model: str, exchange: Exchange, reason: str) -> None:
        work = Work.of(exchange)
        self._ended[model] += work
        self.day.add(model, work)
        self.endings[model, reason] += 1
        self.latency.labels(model).observe(exchange.seconds)
        if timings := exchange.totals().timings:
            self.queue.labels(model).observe(timings.queue_seconds)
            self.first_token.labels(model).observe(timings.queue_seconds + timings.prompt_seconds)


def _histogram(name: str, meaning: str) -> Histogram:
    name = f"vllm:{name}_seconds"
    return Histogram(name, meaning, ["model_name"], buckets=_SECONDS, registry=None)
