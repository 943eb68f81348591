"""`generate` and `stream_generate`, with mlx-lm's arguments."""

from collections.abc import Generator, Iterable
from contextlib import closing
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx_lm.tokenizer_utils import TokenizerWrapper

from .checks import check_utf8
from .decoding.pair import make_pair
from .decoding.prefix import Prefix
from .decoding.responses import GenerationResponse, Progress, responses, summary
from .decoding.sequence import Sequence
from .decoding.settings import BlockSize, ProposalKind, Settings, requested_block_size
from .drafter.model import Drafter
from .errors import DFlashError
from .sampling.acceptance import SamplerFunction
from .sampling.processors import Processor
from .system.blas import use_openblas
from .system.memory import wired_limit
from .target.caches.cache import TargetCache
from .target.caches.options import CacheOptions
from .target.parts import find_parts

Prompt = str | list[int] | mx.array


def stream_generate(
    model: nn.Module,
    tokenizer: Any,
    prompt: Prompt,
    max_tokens: int = 256,
    draft_model: Drafter | None = None,
    stream: mx.Stream | None = None,
    *,
    block_size: BlockSize | None = "auto",
    proposal: ProposalKind | None = None,
    num_draft_tokens: int | None = None,
    sampler: SamplerFunction | None = None,
    logits_processors: Iterable[Processor] | None = None,
    prompt_cache: list[Any] | None = None,
    prefill_step_size: int = 2048,
    max_kv_size: int | None = None,
    kv_bits: int | None = None,
    kv_group_size: int = 64,
    quantized_kv_start: int = 5000,
    prompt_progress_callback: Progress | None = None,
    input_embeddings: None = None,
) -> Generator[GenerationResponse, None, None]:
    """Yields one response for each token, as `mlx_lm.stream_generate` does.

    Args:
        draft_model: A drafter from `load` or `load_drafter`. Without one, decoding is plain.
        block_size: The rows verified in a cycle, drafts plus one. On "auto", each cycle
            takes the number that is expected to be fastest, down to plain steps.
        proposal: "walk" for one chain, "tree" for the likeliest paths, or "auto" for whichever
            pays. By default "auto" if the block size is, and else "walk".
        num_draft_tokens: mlx-lm's way to say `block_size - 1`.
        prompt_cache: Updated in place. When the generator finishes or is closed, it holds
            exactly the prompt and the tokens yielded.

    The other arguments are mlx-lm's. `input_embeddings` is refused.
    """
    if input_embeddings is not None:
        raise DFlashError(
            "input_embeddings is not supported. Pass text or token ids as the prompt."
        )
    if callable(logits_processors):
        raise DFlashError("logits_processors must be a list. Put the function in one.")
    use_openblas()
    if not isinstance(tokenizer, TokenizerWrapper):
        tokenizer = TokenizerWrapper(tokenizer)
    tokens = _prompt_tokens(prompt, tokenizer)
    pair = None if draft_model is None else make_pair(model, draft_model)
    settings = Settings(
        block_size=_block_size(draft_model, requested_block_size(block_size, num_draft_tokens)),
        proposal=proposal,
        max_tokens=max_tokens,
        sampler=sampler,
        processors=tuple(logits_processors or ()),
        end_tokens=frozenset(tokenizer.eos_token_ids),
        prefill_step_size=prefill_step_size,
    )
    settings.check_vocabulary(tokens, (pair.target if pair else find_parts(model)).vocab_size)
    cache_options = CacheOptions(max_kv_size, kv_bits, kv_group_size, quantized_kv_start)
    cache = TargetCache(model, cache_options, prompt_cache)
    prefix = Prefix(model, cache, pair if settings.block_size != 1 else None)
    sequence = Sequence(prefix, tokens, settings)

    with wired_limit(model, draft_model):
        try:
            with closing(responses(sequence, tokenizer, prompt_progress_callback, stream)) as each:
                for response in each:
                    if response.finish_reason:
                        break
                    yield response
        finally:
            if prompt_cache is not None:
                with mx.stream(stream or mx.default_device()):
                    sequence.complete_prefix()
    # After the cache is complete, for callers who stop reading at the finish reason.
    yield response


def generate(
    model: nn.Module, tokenizer: Any, prompt: Prompt, verbose: bool = False, **kwargs: Any
) -> str:
    """The whole reply. Takes the options of `stream_generate`; `verbose` prints text and rates."""
    pieces = []
    for response in stream_generate(model, tokenizer, prompt, **kwargs):
        pieces.append(response.text)
        if verbose:
            print(response.text, end="", flush=True)
    if verbose:
        print(f"\n{summary(response)}")
    return "".join(pieces)


def _block_size(drafter: Drafter | None, requested: BlockSize) -> BlockSize:
    if drafter is not None:
        return requested
    if requested not in ("auto", 1):
        raise DFlashError(f"A block of {requested} needs a drafter. Pass draft_model too.")
    return 1


def _prompt_tokens(prompt: Prompt, tokenizer: TokenizerWrapper) -> list[int]:
    if isinstance(prompt, str):
        check_utf8("The prompt", prompt)
        has_start = tokenizer.bos_token is not None and prompt.startswith(tokenizer.bos_token)
        prompt = tokenizer.encode(prompt, add_special_tokens=not has_start)
    try:
        ids = np.asarray(prompt)
    except (ValueError, RuntimeError):
        ids = np.asarray(None)
    if ids.size == 0:
        raise DFlashError("The prompt is empty. Give at least one token.")
    if ids.ndim != 1 or ids.dtype.kind not in "iu":
        raise DFlashError(
            "prompt must be a string or a flat list of token ids. "
            "For chat messages, call `tokenizer.apply_chat_template` first."
        )
    return ids.tolist()
