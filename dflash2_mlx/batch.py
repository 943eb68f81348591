"""`batch_generate`, with mlx-lm's arguments and result."""

import copy
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from numbers import Integral
from time import perf_counter
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.generate import BatchResponse, BatchStats

from .checks import whole_number
from .decoding.decoder import Decoder
from .decoding.known_decoders import decoder_for
from .decoding.sequence import Sequence
from .decoding.settings import BlockSize, ProposalKind, settings_from
from .decoding.stream import cycles
from .drafter.network import DraftNetwork
from .errors import DFlashError
from .generation import prompt_tokens, start_alone, wrapped
from .ranks.rank import rank_sharing
from .ranks.replay import refuse_prompt_cache
from .sampling.acceptance import SamplerFunction, Token, normalised
from .sampling.processors import Processor
from .system.blas import use_openblas
from .system.memory import wired_limit
from .target.options import CacheOptions, check_cache

_MAX_TOKENS = 128


@dataclass
class _Reply:
    """What one prompt has been answered so far, without the end token."""

    tokens: list[int] = field(default_factory=list)
    logprobs: list[mx.array] = field(default_factory=list)  # those of each cycle's tokens
    cache: list[Any] = field(default_factory=list)

    def add(self, emitted: list[Token], with_logprobs: bool) -> None:
        self.tokens += [token.id for token in emitted]
        if emitted and with_logprobs:
            rows = normalised(mx.stack([token.logits for token in emitted]))
            ids = mx.array([[token.id] for token in emitted])
            self.logprobs.append(mx.take_along_axis(rows, ids, axis=1))
            mx.async_eval(self.logprobs[-1])  # or the graph would keep every row's logits


def batch_generate(
    model: nn.Module,
    tokenizer: Any,
    prompts: list[list[int]],
    prompt_caches: list[list[Any]] | None = None,
    max_tokens: int | list[int] | None = _MAX_TOKENS,
    verbose: bool = False,
    return_prompt_caches: bool = False,
    return_token_ids: bool = False,
    return_logprobs: bool = False,
    *,
    draft_model: DraftNetwork | None = None,
    block_size: BlockSize | None = "auto",
    proposal: ProposalKind | None = None,
    exact: bool | None = None,
    sampler: SamplerFunction | None = None,
    logits_processors: Iterable[Processor] | None = None,
    completion_batch_size: int = 32,
    prefill_batch_size: int = 8,
    prefill_step_size: int = 2048,
    max_kv_size: int | None = None,
    stream: mx.Stream | None = None,
) -> BatchResponse:
    """Replies to several prompts at once, as `mlx_lm.batch_generate` does.

    The drafts of all replies are verified in one pass. `draft_model`, `block_size`, `proposal` and
    `exact` are as in `stream_generate`. The other arguments are mlx-lm's; `prefill_batch_size` is
    only a hint, as each prompt is read in passes of its own.
    """
    use_openblas()
    tokenizer, decoder = wrapped(tokenizer), decoder_for(model, draft_model)
    if return_prompt_caches and rank_sharing(model):
        refuse_prompt_cache()
    listed = list(prompts)
    if isinstance(prompts, str) or any(isinstance(prompt, Integral) for prompt in listed):
        raise DFlashError("prompts must be a list of prompts. For one, use `generate`.")
    tokens = [prompt_tokens(prompt, tokenizer) for prompt in listed]
    if max_tokens is None:
        max_tokens = _MAX_TOKENS
    if isinstance(max_tokens, Integral):
        max_tokens = [int(max_tokens)] * len(tokens)
    limits = _one_each("max_tokens", max_tokens, len(tokens))
    caches: list[Any] = [None] * len(tokens)
    if prompt_caches:
        caches = _one_each("prompt_caches", prompt_caches, len(tokens))
    width = whole_number("completion_batch_size", completion_batch_size)
    whole_number("prefill_batch_size", prefill_batch_size)
    shared = settings_from(
        block_size=block_size,
        proposal=proposal,
        exact=exact,
        sampler=sampler,
        logits_processors=logits_processors,
        prefill_step_size=prefill_step_size,
    ).for_model(tokenizer, bool(decoder.proposer))
    settings, options = [replace(shared, max_tokens=n) for n in limits], CacheOptions(max_kv_size)
    for prompt, cache in zip(tokens, caches, strict=True):  # now, and not after hours of work
        shared.check_vocabulary(prompt, decoder.target.parts.vocab_size)
        check_cache(model, options, cache)
    sequences = (
        start_alone(decoder, prompt, own, options, copy.deepcopy(cache))
        for prompt, own, cache in zip(tokens, settings, caches, strict=True)
    )

    replies, stats = [_Reply() for _ in tokens], BatchStats()
    with wired_limit(model, decoder.drafter), mx.stream(stream or mx.default_device()):
        for index, sequence, emitted in _decode(decoder, sequences, width, stats):
            ends = sequence.finish_reason == "stop"
            replies[index].add(emitted[:-1] if ends else emitted, return_logprobs)
            if sequence.finish_reason and return_prompt_caches:
                decoder.complete(sequence)
                replies[index].cache = decoder.target.prompt_cache(sequence.prefix.cache)
        logprobs = [[float(x) for part in each.logprobs for x in part] for each in replies]
    decoder.save_costs()
    if verbose:
        print(_summary(stats))
    return BatchResponse(
        texts=[tokenizer.decode(reply.tokens) for reply in replies],
        stats=stats,
        caches=[reply.cache for reply in replies] if return_prompt_caches else None,
        token_ids=[reply.tokens for reply in replies] if return_token_ids else None,
        logprobs=logprobs if return_logprobs else None,
    )


def _decode(
    decoder: Decoder, sequences: Iterable[Sequence], width: int, stats: BatchStats
) -> Iterator[tuple[int, Sequence, list[Token]]]:
    """Runs the batch and fills in `stats`. Yields each cycle's tokens, with their sequence and its
    index."""
    indices: dict[Sequence, int] = {}
    started = mark = perf_counter()

    def lap() -> float:
        nonlocal mark
        began, mark = mark, perf_counter()
        return mark - began

    def numbered() -> Iterator[Sequence]:
        for index, sequence in enumerate(sequences):
            indices[sequence] = index
            stats.prompt_tokens += sequence.prompt_length - 1  # the last is read in a cycle
            yield sequence

    def time_chunk(_: Sequence) -> None:
        stats.prompt_time += lap()

    for emitted in cycles(decoder, numbered(), width, time_chunk):
        stats.decode_time += lap()
        stats.generation_steps += 1
        stats.generation_tokens += sum(map(len, emitted.values()))
        for sequence, tokens in emitted.items():
            yield indices[sequence], sequence, tokens
            if sequence.finish_reason:
                del indices[sequence]  # which frees its caches
    stats.wall_time, stats.peak_memory = perf_counter() - started, mx.get_peak_memory() / 1e9


def _one_each(name: str, values: Any, prompts: int) -> list[Any]:
    if not isinstance(values, list | tuple) or len(values) != prompts:
        raise DFlashError(f"{name} must be a list with an item for each of the {prompts} prompts.")
    return list(values)


def _summary(stats: BatchStats) -> str:
    return (
        f"{stats.generation_tokens} tokens at {stats.generation_tps:.1f} tokens/s | "
        f"prompts {stats.prompt_tokens} tokens at {stats.prompt_tps:.1f} tokens/s | "
        f"peak memory {stats.peak_memory:.2f} GB"
    )
