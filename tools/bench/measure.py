"""Running the arms in turn, so that a drift in the machine's speed hits all alike."""

import math
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

import mlx.core as mx
from mlx_lm.generate import generation_stream

from .arms import Arm, Sampling, Yielded
from .prompts import Workload

_WARM_UP_TOKENS = 16
_WARM_UP_PROMPT = 64


@dataclass(frozen=True)
class Run:
    arm: str
    task: str
    sampling: str
    prompt: int  # the index of its case
    tokens: list[int]  # of each prompt's reply in turn
    decoded: int  # how many of them came after the first step
    cycles: int
    first_token_seconds: float
    decode_seconds: float  # from the first token to the last
    peak_bytes: int


def measure(
    arms: list[Arm],
    cases: list[Workload],
    samplings: list[Sampling],
    max_tokens: int,
    repeats: int,
    turn_seconds: float = math.inf,
) -> Iterator[Run]:
    """Runs every arm on every case.

    After `turn_seconds` an arm gives way to the one with the fewest tokens, even in a reply.
    """
    for arm, sampling in product(arms, samplings):
        ends = [prompt[-_WARM_UP_PROMPT:] for prompt in cases[0].prompts]
        list(arm.run(ends, _WARM_UP_TOKENS, sampling))
    rounds = product(range(repeats), samplings, enumerate(cases))
    for seed, (repeat, sampling, (index, case)) in enumerate(rounds):
        first = (repeat + index) % len(arms)  # no arm always goes first
        replies = [
            _Reply(arm.name, arm.run(case.prompts, max_tokens, sampling), seed)
            for arm in arms[first:] + arms[:first]
        ]
        while replies:
            reply = min(replies, key=lambda reply: reply.count)
            if reply.ends_within(turn_seconds):
                replies.remove(reply)
                yield reply.as_run(case.task, sampling.name, index)


class _Reply:
    """One arm's run on one case, with a clock that runs only in its own turns."""

    def __init__(self, arm: str, steps: Iterator[Yielded], seed: int) -> None:
        self.count = self._first_count = 0  # of tokens
        self._tokens: dict[int, list[int]] = defaultdict(list)
        self._arm, self._steps, self._seed = arm, steps, seed
        self._times: list[float] = []
        self._seconds, self._cycles, self._peak = 0.0, 0, 0

    def ends_within(self, seconds: float) -> bool:
        if not self.count:
            mx.random.seed(self._seed)
        mx.reset_peak_memory()
        started, ended = time.perf_counter(), True
        for new, cycles in self._steps:
            elapsed = time.perf_counter() - started
            self._times.append(self._seconds + elapsed)
            for index, tokens in new.items():
                self._tokens[index] += tokens
                self.count += len(tokens)
            self._first_count = self._first_count or self.count
            self._cycles = cycles
            if elapsed > seconds:
                ended = False
                break
        _finish_pipelined_work()
        self._seconds += time.perf_counter() - started
        self._peak = max(self._peak, mx.get_peak_memory())
        return ended

    def as_run(self, task: str, sampling: str, prompt: int) -> Run:
        return Run(
            arm=self._arm,
            task=task,
            sampling=sampling,
            prompt=prompt,
            tokens=[token for index in sorted(self._tokens) for token in self._tokens[index]],
            decoded=self.count - self._first_count,
            cycles=self._cycles,
            first_token_seconds=self._times[0],
            decode_seconds=self._times[-1] - self._times[0],
            peak_bytes=self._peak,
        )


def _finish_pipelined_work() -> None:
    """Waits for any step that was started ahead, so that it does not run in the next arm's time."""
    mx.synchronize()
    mx.synchronize(generation_stream)
