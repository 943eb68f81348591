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
    named_tokens: tuple[int, ...]
    looks_back: int  # how many of the latest tokens it reads; 0 for all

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
    sizes = {
        "repetition_context_size": repetition_context_size,
        "presence_context_size": presence_context_size,
        "frequency_context_size": frequency_context_size,
    }
    contexts = {name: whole_number(name, size or 0, 0, 2**31 - 1) for name, size in sizes.items()}
    functions = sample_utils.make_logits_processors(
        bias,
        number("repetition_penalty", repetition_penalty or 0, 0),
        contexts["repetition_context_size"],
        number("presence_penalty", presence_penalty or 0),
        contexts["presence_context_size"],
        number("frequency_penalty", frequency_penalty or 0),
        contexts["frequency_context_size"],
    )
    looks_back = max(contexts.values()) if all(contexts.values()) else 0
    return [StatelessProcessor(function, tuple(bias), looks_back) for function in functions]


def process_rows(
    processors: Sequence[Processor],
    tokens: list[int],
    drafts: mx.array,
    paths: list[list[int]],
    logits: mx.array,
) -> mx.array:
    """Lazily. Each row of `logits` is processed after `tokens` and the drafts on its own path."""
    if not processors:
        return logits
    reaches = [p.looks_back if isinstance(p, StatelessProcessor) else 0 for p in processors]
    known = mx.array(tokens[-max(reaches) :] if all(reaches) else tokens, mx.int32)
    drafts, logits, rows = drafts.astype(mx.int32), logits.astype(mx.float32), []
    for index, path in enumerate(paths):
        seen = mx.concatenate([known, drafts[mx.array(path)]]) if path else known
        row = logits[index : index + 1]
        for processor in processors:
            row = processor(seen, row)
        rows.append(row)
    return mx.concatenate(rows)
