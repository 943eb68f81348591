"""Logits processors: mlx-lm's bias and penalties, in a form that runs on a whole batch at once."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate
from typing import Literal, get_args

import mlx.core as mx
import numpy as np
from mlx_lm import sample_utils

from ..checks import number, whole_number
from ..target.block import Block

# (tokens so far `[count]`, logits `[1, vocab]`) to logits
Processor = Callable[[mx.array, mx.array], mx.array]
Kind = Literal["bias", "repetition", "presence", "frequency"]


@dataclass(frozen=True)
class StatelessProcessor:
    """A processor that remembers nothing between calls, so it may see rows that are refused."""

    kind: Kind
    penalty: float = 0.0
    looks_back: int = 0  # how many of the latest tokens it reads; 0 for all
    skips: int = 0  # how many of the first tokens it must not be given
    bias: Mapping[int, float] = field(default_factory=dict)

    def __call__(self, tokens: mx.array, logits: mx.array) -> mx.array:
        return self._of_mlx_lm(tokens, logits)

    @cached_property
    def _of_mlx_lm(self) -> Processor:
        if self.kind == "bias":
            return sample_utils.make_logits_processors(dict(self.bias))[0]
        return getattr(sample_utils, f"make_{self.kind}_penalty")(self.penalty, self.looks_back)

    def first_read(self, length: int) -> int:
        """The first that it reads of that many tokens."""
        return max(self.skips, length - (self.looks_back or length))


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
    repetition, presence, frequency = (
        whole_number(name, size or 0, 0, 2**31 - 1) for name, size in sizes.items()
    )
    return _with_an_effect(
        StatelessProcessor("bias", bias=bias),
        StatelessProcessor(
            "repetition", number("repetition_penalty", repetition_penalty or 0, 0), repetition
        ),
        StatelessProcessor("presence", number("presence_penalty", presence_penalty or 0), presence),
        StatelessProcessor(
            "frequency", number("frequency_penalty", frequency_penalty or 0), frequency
        ),
    )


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
    presence = number("presence_penalty", presence_penalty or 0)
    frequency = number("frequency_penalty", frequency_penalty or 0)
    return _with_an_effect(
        StatelessProcessor("presence", presence, presence_context_size, prompt_length),
        StatelessProcessor("frequency", frequency, frequency_context_size, prompt_length),
    )


def _with_an_effect(*processors: StatelessProcessor) -> list[Processor]:
    return [each for each in processors if each.penalty or each.bias]


def process_row(processors: Sequence[Processor], tokens: list[int], logits: mx.array) -> mx.array:
    """Calls any processors on the logits `[1, vocab]` that follow `tokens`."""
    logits = logits.astype(mx.float32)
    for each in processors:
        start = each.first_read(len(tokens)) if isinstance(each, StatelessProcessor) else 0
        logits = each(mx.array(tokens[start:], mx.int32), logits)
    return logits


def process_blocks(
    processors: list[Sequence[StatelessProcessor]],
    tokens: list[list[int]],
    blocks: list[Block],
    logits: mx.array,
) -> mx.array:
    """What `process_row` gives for every row of these blocks, whose `logits` lie end to end.

    A row follows its sequence's `tokens` and the drafts on its own path. Each kind of processor
    runs once for all sequences, and each sequence's own order is kept. Nothing is waited for.
    """
    if not any(processors):
        return logits
    logits, vocab = logits.astype(mx.float32), logits.shape[1]
    starts = [0, *accumulate(block.rows for block in blocks)]
    drafts, meanings = _drafts_on_host(blocks, vocab)
    waiting = [list(own) for own in processors]
    while any(waiting):
        for kind in get_args(Kind):
            entries = [
                _entries(own.pop(0), tokens[index], drafts[index], blocks[index], starts[index])
                for index, own in enumerate(waiting)
                if own and own[0].kind == kind
            ]
            if entries:
                rows, ids, amounts = (
                    mx.array(np.concatenate(x)) for x in zip(*entries, strict=True)
                )
                if rows.size:
                    logits = _changed(
                        kind, logits, (rows, ids if meanings is None else meanings[ids]), amounts
                    )
    return logits


def _drafts_on_host(blocks: list[Block], vocab: int) -> tuple[list[np.ndarray], mx.array | None]:
    """Each block's drafts. A walk's are still on the device, so numbers from `vocab` on stand for
    them, and then the second result gives the token for every number."""
    drafts, walks, end = [], [], vocab
    for block in blocks:
        if block.candidates is None:
            drafts.append(np.array(block.drafts, np.int32))
        else:
            drafts.append(np.arange(end, end := end + len(block.drafts), dtype=np.int32))
            walks.append(block.drafts)
    return drafts, mx.concatenate([mx.arange(vocab, dtype=mx.uint32), *walks]) if walks else None


def _entries(
    processor: StatelessProcessor, tokens: list[int], drafts: np.ndarray, block: Block, start: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The row, the token and the amount of each change. The block's rows count from `start`."""
    if processor.kind == "bias":
        ids = [np.array(list(processor.bias), np.int32)] * block.rows
        amounts = np.tile(list(processor.bias.values()), block.rows)
    else:
        first = min(processor.first_read(len(tokens)), len(tokens))
        known = np.array(tokens[first:], np.int32)
        seen = (np.concatenate([known, drafts[path]]) for path in block.paths)
        ids = [row[processor.first_read(first + len(row)) - first :] for row in seen]
        amounts = np.full(sum(map(len, ids)), processor.penalty)
    rows = np.arange(start, start + block.rows, dtype=np.int32).repeat(list(map(len, ids)))
    return rows, np.concatenate(ids), amounts


def _changed(kind: Kind, logits: mx.array, at: tuple[mx.array, mx.array], by: mx.array) -> mx.array:
    if kind == "bias":
        return logits.at[at].add(by)
    if kind == "frequency":
        return logits.at[at].subtract(by)
    # These two count once for a token that occurs often: each of its entries writes the same.
    old = logits[at]
    logits[at] = old - by if kind == "presence" else mx.where(old < 0, old * by, old / by)
    return logits
