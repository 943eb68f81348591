"""Running the arms in turn, so that a drift in the machine's speed hits all alike."""

import time
from collections.abc import Iterator
from dataclasses import dataclass

from .arms import Arm
from .prompts import Prompt

_WARM_UP_TOKENS = 12


@dataclass(frozen=True)
class Run:
    arm: str
    task: str
    prompt: int  # its index
    tokens: list[int]
    cycles: int
    first_token_seconds: float
    decode_seconds: float  # from the first token to the last


def measure(arms: list[Arm], prompts: list[Prompt], max_tokens: int, repeats: int) -> Iterator[Run]:
    for arm in arms:
        list(arm.run(prompts[0].tokens, _WARM_UP_TOKENS))
    for repeat in range(repeats):
        for index, prompt in enumerate(prompts):
            first = (repeat + index) % len(arms)  # no arm always goes first
            for arm in arms[first:] + arms[:first]:
                yield _run(arm, prompt, index, max_tokens)


def _run(arm: Arm, prompt: Prompt, index: int, max_tokens: int) -> Run:
    started = time.perf_counter()
    steps = [(*step, time.perf_counter()) for step in arm.run(prompt.tokens, max_tokens)]
    (_, _, first), (_, cycles, last) = steps[0], steps[-1]
    tokens = [token for new, *_ in steps for token in new]
    return Run(arm.name, prompt.task, index, tokens, cycles, first - started, last - first)
