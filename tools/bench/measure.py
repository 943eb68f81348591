"""Running the arms in turn, so that a drift in the machine's speed hits all alike."""

import time
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

import mlx.core as mx
from mlx_lm.generate import generation_stream

from .arms import Arm, Sampling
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
    arms: list[Arm], prompts: list[Prompt], samplings: list[Sampling], max_tokens: int, repeats: int
) -> Iterator[Run]:
    for arm, sampling in product(arms, samplings):
        list(arm.run(prompts[0].tokens[-_WARM_UP_PROMPT:], _WARM_UP_TOKENS, sampling))
    rounds = product(range(repeats), samplings, enumerate(prompts))
    for seed, (repeat, sampling, (index, prompt)) in enumerate(rounds):
        first = (repeat + index) % len(arms)  # no arm always goes first
        for arm in arms[first:] + arms[:first]:
            mx.random.seed(seed)
            yield _run(arm, prompt, index, sampling, max_tokens)


def _run(arm: Arm, prompt: Prompt, index: int, sampling: Sampling, max_tokens: int) -> Run:
    mx.reset_peak_memory()
    started = time.perf_counter()
    steps = [(*step, time.perf_counter()) for step in arm.run(prompt.tokens, max_tokens, sampling)]
    _finish_pipelined_work()
    (_, _, first), (_, cycles, last) = steps[0], steps[-1]
    return Run(
        arm=arm.name,
        task=prompt.task,
        sampling=sampling.name,
        prompt=index,
        tokens=[token for new, *_ in steps for token in new],
        cycles=cycles,
        first_token_seconds=first - started,
        decode_seconds=last - first,
        peak_bytes=mx.get_peak_memory(),
    )


def _finish_pipelined_work() -> None:
    """A step that was started ahead must not run into the next arm's time."""
    mx.synchronize()
    mx.synchronize(generation_stream)
