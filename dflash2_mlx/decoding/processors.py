"""Logits processors: mlx-lm's bias and penalties, marked as safe to run on unverified rows."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import mlx.core as mx
from mlx_lm import sample_utils

from ..checks import number, whole_number

# (tokens so far `[count]`, logits `[1, vocab]`) to logits
Processor = Callable[[mx.array, mx.array], mx.array]


@dataclass(frozen=True)
class StatelessProcessor:
    """Remembers nothing between calls, so it may see rows that are then refused."""

    function: Processor
    named_tokens: tuple[int, ...] = ()

    def __call__(self, tokens: mx.array, logits: mx.array) -> mx.array:
        return self.function(tokens, logits)


def make_logits_processors(
    logit_bias: Mapping[int, float] | None = None,
    repetition_penalty: float | None = None,
    repetition_context_size: int | None = 20,
    presence_penalty: float | None = None,
    presence_context_size: int | None = 20,
    frequency_penalty: float | None = None,
    frequency_context_size: int | None = 20,
) -> list[Processor]:
    """Processors with the arguments and meaning of `mlx_lm.sample_utils.make_logits_processors`.

    Unlike other processors, they keep the rejection rule and the single wait in a cycle.
    A context size of None or 0 covers all tokens.
    """
    bias = {
        whole_number("Each key of logit_bias", token, 0, 2**31 - 1): (
            -math.inf if value == -math.inf else number("Each value of logit_bias", value)
        )
        for token, value in (logit_bias or {}).items()
    }
    functions = sample_utils.make_logits_processors(
        bias,
        number("repetition_penalty", repetition_penalty or 0, 0),
        whole_number("repetition_context_size", repetition_context_size or 0, 0, 2**31 - 1),
        number("presence_penalty", presence_penalty or 0),
        whole_number("presence_context_size", presence_context_size or 0, 0, 2**31 - 1),
        number("frequency_penalty", frequency_penalty or 0),
        whole_number("frequency_context_size", frequency_context_size or 0, 0, 2**31 - 1),
    )
    return [StatelessProcessor(function, tuple(bias)) for function in functions]


def process(processors: Sequence[Processor], tokens: mx.array, logits: mx.array) -> mx.array:
    for processor in processors:
        logits = processor(tokens, logits)
    return logits
