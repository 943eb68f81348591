"""Running sequences outside the server: cycle by cycle, or token by token as in mlx-lm."""

import time
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

import mlx.core as mx
from mlx_lm.generate import GenerationResponse as _MlxLmResponse
from mlx_lm.tokenizer_utils import TokenizerWrapper

from ..sampling.acceptance import Token, copied_logits, normalised
from .decoder import Decoder
from .sequence import Batch, Sequence

# (prompt tokens read, prompt tokens to read)
Progress = Callable[[int, int], None]


@dataclass
class GenerationResponse(_MlxLmResponse):
    """mlx-lm's fields, plus the cycles so far and the mean number of tokens that one gave.

    The first token belongs to no cycle, and both are 0 in its response.
    """

    cycles: int = 0
    acceptance_length: float = 0.0

    def __getattribute__(self, name: str) -> Any:
        # Stored as logits and normalised when read: few callers do, and it spans the vocabulary.
        value = super().__getattribute__(name)
        return normalised(value) if name == "logprobs" else value


def cycles(
    decoder: Decoder,
    sequences: Iterable[Sequence],
    width: int,
    after_chunk: Callable[[Sequence], None] = lambda _: None,
) -> Iterator[dict[Sequence, list[Token]]]:
    """Runs up to `width` sequences together, and yields each cycle's tokens.

    When one finishes, the next has its prompt read and takes its place. A sequence's own error is
    raised.
    """
    waiting = iter(sequences)
    batch: Batch = []
    while True:
        for sequence in islice(waiting, width - len(batch)):
            while sequence.is_reading:
                decoder.read(sequence)
                after_chunk(sequence)
            batch.append(sequence)
        if not batch:
            return
        emitted = dict(zip(batch, decoder.step(batch), strict=True))
        for sequence in batch:
            if sequence.error:
                raise sequence.error
        yield emitted
        batch = [sequence for sequence in batch if not sequence.finish_reason]


def responses(
    decoder: Decoder,
    sequence: Sequence,
    tokenizer: TokenizerWrapper,
    progress: Progress | None = None,
    stream: mx.Stream | None = None,
) -> Generator[GenerationResponse, None, None]:
    """Runs one sequence alone. However this ends, its prefix holds only tokens yielded."""
    detokenizer = tokenizer.detokenizer
    report = progress or (lambda *_: None)
    cached = len(sequence.prefix.tokens)
    prompt_tokens = sequence.prompt_length - cached

    def report_chunk(_: Sequence) -> None:
        report(len(sequence.prefix.tokens) - cached, prompt_tokens)

    running = cycles(decoder, [sequence], 1, report_chunk)

    def step() -> list[tuple[Token, mx.array]]:
        # Never held across a yield, where it would capture the caller's own operations.
        with mx.stream(stream or mx.default_device()):
            tokens = next(running)[sequence]
            return list(zip(tokens, copied_logits(tokens), strict=True))

    count = 0
    try:
        started = time.perf_counter()
        report(0, prompt_tokens)
        emitted = step()
        report(prompt_tokens, prompt_tokens)
        first_token_at = time.perf_counter()

        while True:
            for token, logits in emitted:
                finish_reason = sequence.finish_reason if token is emitted[-1][0] else None
                if finish_reason != "stop":
                    detokenizer.add_token(token.id)
                if finish_reason:
                    detokenizer.finalize()
                count += 1
                yield GenerationResponse(
                    text=detokenizer.last_segment,
                    token=token.id,
                    logprobs=logits,
                    from_draft=token.row is not None,
                    prompt_tokens=prompt_tokens,
                    prompt_tps=prompt_tokens / (first_token_at - started),
                    generation_tokens=count,
                    generation_tps=count / max(time.perf_counter() - first_token_at, 1e-9),
                    peak_memory=mx.get_peak_memory() / 1e9,
                    finish_reason=finish_reason,
                    cycles=sequence.cycles,
                    acceptance_length=sequence.acceptance_length,
                )
            if sequence.finish_reason:
                return
            emitted = step()
    finally:
        sequence.stop_after(count)


def summary(last: GenerationResponse) -> str:
    """One line on a whole reply."""
    parts = [f"{last.generation_tokens} tokens"]
    if last.cycles:  # a single token has no rate
        parts[0] += f" at {last.generation_tps:.1f} tokens/s"
        parts.append(f"acceptance length {last.acceptance_length:.2f}")
    parts.append(f"prompt {last.prompt_tokens} tokens at {last.prompt_tps:.1f} tokens/s")
    parts.append(f"peak memory {last.peak_memory:.2f} GB")
    return " | ".join(parts)
