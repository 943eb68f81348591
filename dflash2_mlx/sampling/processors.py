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
    """A processor that remembers nothing between calls, so it may see rows that are refused."""

    function: Processor
    named_tokens: tuple[int, ...]
    looks_back: int  # how many of the latest tokens it reads; 0 for all
    skips: int = 0  # how many of the first tokens it must not be given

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


def reply_penalties(
    prompt_length: int,
    presence_penalty: float | None,
    frequency_penalty: float | None,
    presence_context_size: int = 0,
    frequency_context_size: int = 0,
) -> list[Processor]:
    """The two penalties as OpenAI defines them: over the reply, and not the prompt.

    A context size of 0 covers all of the reply.
    """
    functions = sample_utils.make_logits_processors(
        presence_penalty=number("presence_penalty", presence_penalty or 0),
        presence_context_size=presence_context_size,
        frequency_penalty=number("frequency_penalty", frequency_penalty or 0),
        frequency_context_size=frequency_context_size,
    )
    return [StatelessProcessor(function, (), 0, prompt_length) for function in functions]


def process_rows(
    processors: Sequence[Processor],
    tokens: list[int],
    drafts: mx.array,
    paths: list[list[int]],
    logits: mx.array,
) -> mx.array:
    """Runs the processors on each row of `logits`, with `tokens` and the drafts on that row's own
    path as its history. Nothing is evaluated."""
    if not processors:
        return logits
    starts = [_first_read(processor, len(tokens)) for processor in processors]
    known = {start: mx.array(tokens[start:], mx.int32) for start in set(starts)}
    drafts, logits, rows = drafts.astype(mx.int32), logits.astype(mx.float32), []
    for index, path in enumerate(paths):
        seen = known
        if path:
            drafted = drafts[mx.array(path)]
            seen = {start: mx.concatenate([before, drafted]) for start, before in known.items()}
        row = logits[index : index + 1]
        for processor, start in zip(processors, starts, strict=True):
            row = processor(seen[start], row)
        rows.append(row)
    return mx.concatenate(rows)


def _first_read(processor: Processor, length: int) -> int:
    if not isinstance(processor, StatelessProcessor):
        return 0
    return max(processor.skips, length - (processor.looks_back or length))
