"""Running the arms in turn, so that a drift in the machine's speed hits all alike."""

import math
import time
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

import mlx.core as mx
from mlx_lm.generate import generation_stream

from .arms import Arm, Sampling, Step
from .prompts import Prompt

_WARM_UP_TOKENS = 16
_WARM_UP_PROMPT = 64


@dataclass(frozen=True)
class Run:
    arm: str
    task: str
    sampling: str
    prompt: int  # its index
    tokens: list[int]
    cycles: int
    first_token_seconds: float
    decode_seconds: float  # from the first token to the last
    peak_bytes: int


def measure(
    arms: list[Arm],
    prompts: list[Prompt],
    samplings: list[Sampling],
    max_tokens: int,
    repeats: int,
    turn_seconds: float = math.inf,
) -> Iterator[Run]:
    """After `turn_seconds` an arm gives way to the one with the fewest tokens, even in a reply."""
    for arm, sampling in product(arms, samplings):
        list(arm.run(prompts[0].tokens[-_WARM_UP_PROMPT:], _WARM_UP_TOKENS, sampling))
    rounds = product(range(repeats), samplings, enumerate(prompts))
    for seed, (repeat, sampling, (index, prompt)) in enumerate(rounds):
        first = (repeat + index) % len(arms)  # no arm always goes first
        replies = [
            _Reply(arm.name, arm.run(prompt.tokens, max_tokens, sampling), seed)
            for arm in arms[first:] + arms[:first]
        ]
        while replies:
            reply = min(replies, key=lambda reply: len(reply.tokens))
            if reply.ends_within(turn_seconds):
                replies.remove(reply)
                yield reply.as_run(prompt.task, sampling.name, index)


class _Reply:
    """Its clock runs only in its own turns."""

    def __init__(self, arm: str, steps: Iterator[Step], seed: int) -> None:
        self.tokens: list[int] = []
        self._arm, self._steps, self._seed = arm, steps, seed
        self._times: list[float] = []
        self._seconds, self._cycles, self._peak = 0.0, 0, 0

    def ends_within(self, seconds: float) -> bool:
        if not self.tokens:
            mx.random.seed(self._seed)
        mx.reset_peak_memory()
        started, ended = time.perf_counter(), True
        for new, cycles in self._steps:
            elapsed = time.perf_counter() - started
            self._times.append(self._seconds + elapsed)
            self.tokens += new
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
            tokens=self.tokens,
            cycles=self._cycles,
            first_token_seconds=self._times[0],
            decode_seconds=self._times[-1] - self._times[0],
            peak_bytes=self._peak,
        )


def _finish_pipelined_work() -> None:
    """A step that was started ahead must not run into the next arm's time."""
    mx.synchronize()
    mx.synchronize(generation_stream)
