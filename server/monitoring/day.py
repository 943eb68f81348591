"""Today's work, by model and in steps of five minutes. It starts anew at local midnight."""

import time
from collections import defaultdict
from collections.abc import Callable
from datetime import datetime

from pydantic import BaseModel

from .work import Work

STEP_SECONDS = 300


class Step(BaseModel):
    at: float  # when it begins
    work: Work  # of the requests that ended in it


class ModelDay(BaseModel):
    name: str
    totals: Work
    series: list[Step]  # only the steps in which a request ended


class Today(BaseModel):
    since: float  # midnight, or the server's start
    now: float
    step_seconds: int
    models: list[ModelDay]


class Day:
    def __init__(self, clock: Callable[[], float] = time.time) -> None:
        self._clock, self._since = clock, clock()
        self._steps: dict[str, dict[float, Work]] = defaultdict(lambda: defaultdict(Work))

    def add(self, model: str, work: Work) -> None:
        now = self._now()
        self._steps[model][now - now % STEP_SECONDS] += work

    def today(self) -> Today:
        now = self._now()
        models = [
            ModelDay(
                name=name,
                totals=sum(steps.values(), Work()),
                series=[Step(at=at, work=steps[at]) for at in sorted(steps)],
            )
            for name, steps in self._steps.items()
        ]
        return Today(since=self._since, now=now, step_seconds=STEP_SECONDS, models=models)

    def _now(self) -> float:
        """Reads the clock, and forgets the record if it is another day's."""
        now = datetime.fromtimestamp(seconds := self._clock())
        if now.date() != datetime.fromtimestamp(self._since).date():
            self._since = datetime.combine(now, datetime.min.time()).timestamp()
            self._steps.clear()
        return seconds
