"""`generate` and `stream_generate`, with mlx-lm's arguments."""

from collections.abc import Generator, Iterable
from contextlib import closing
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx_lm.tokenizer_utils import TokenizerWrapper

from .checks import check_utf8
from .decoding.decoder import Decoder
from .decoding.known_decoders import decoder_for
from .decoding.prompt import Prompt, encode_raw
from .decoding.sequence import Sequence
from .decoding.settings import BlockSize, ProposalKind, Settings, settings_from
from .decoding.stream import GenerationResponse, Progress, responses, summary
from .drafter.network import DraftNetwork
from .errors import DFlashError
from .images.reader import ImageReader
from .sampling.acceptance import SamplerFunction
from .sampling.processors import Processor
from .system.blas import use_openblas
from .system.memory import wired_limit
from .target.options import CacheOptions


def stream_generate(
    model: nn.Module,
    tokenizer: Any,
    prompt: str | list[int] | mx.array,
    max_tokens: int = 256,
    draft_model: DraftNetwork | None = None,
    stream: mx.Stream | None = None,
    *,
    block_size: BlockSize | None = "auto",
    proposal: ProposalKind | None = None,
    num_draft_tokens: int | None = None,
    exact: bool | None = None,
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
    images: list[Any] | None = None,
    max_image_pixels: int | None = None,
) -> Generator[GenerationResponse, None, None]:
    """Yields one response for each token, as `mlx_lm.stream_generate` does.

    Args:
        draft_model: A drafter from `load` or `load_drafter`. Without one, decoding is plain,
            unless `proposal` is "copy".
        block_size: The rows verified in a cycle, drafts plus one. On "auto", each cycle
            takes the number that is expected to be fastest, down to plain steps.
        proposal: "walk" for one chain, "tree" for the likeliest paths, "auto" for whichever
            pays, or "copy" for drafts from the context alone, which needs no drafter.
            By default "auto" if the block size is, and else "walk".
        num_draft_tokens: mlx-lm's way to say `block_size - 1`.
        exact: Whether tokens and log-probabilities must be the same to the bit, however they are
            drafted. By default they are if the sampler has a seed.
        prompt_cache: Updated in place. When the generator finishes or is closed, it holds
            exactly the prompt and the tokens yielded.
        images: Paths or Pillow images, one for each of the prompt's image placeholders. They
            need the `vision` extra, and a model from `load`.
        max_image_pixels: Larger images are scaled down to this. By default, to 1,536 tokens.

    The other arguments are mlx-lm's. `input_embeddings` is refused.
    """
    if input_embeddings is not None:
        raise DFlashError(
            "input_embeddings is not supported. Pass text or token ids, and any images."
        )
    use_openblas()
    tokenizer = wrapped(tokenizer)
    tokens = prompt_tokens(prompt, tokenizer)
    decoder = decoder_for(model, draft_model)
    settings = settings_from(
        block_size=block_size,
        num_draft_tokens=num_draft_tokens,
        proposal=proposal,
        exact=exact,
        max_tokens=max_tokens,
        sampler=sampler,
        logits_processors=logits_processors,
        prefill_step_size=prefill_step_size,
    ).for_model(tokenizer, bool(decoder.proposer))
    cache_options = CacheOptions(max_kv_size, kv_bits, kv_group_size, quantized_kv_start)
    whole = with_images(tokens, ImageReader(decoder.vision, max_image_pixels), images)
    sequence = start_alone(decoder, whole, settings, cache_options, prompt_cache)
    yield from stream_reply(decoder, sequence, tokenizer, prompt_progress_callback, stream)


def generate(
    model: nn.Module,
    tokenizer: Any,
    prompt: str | list[int] | mx.array,
    verbose: bool = False,
    **kwargs: Any,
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


def with_images(tokens: list[int], reader: ImageReader, images: list[Any] | None) -> Prompt:
    """The prompt of tokens that have one placeholder for each path or Pillow image."""
    if images is None or (isinstance(images, list | tuple) and not images):
        return Prompt(tokens)
    tokens, placed = reader.placed(tokens, reader.read_all(images))
    return Prompt(tokens, images=placed)


def start_alone(
    decoder: Decoder,
    prompt: Prompt | list[int],
    settings: Settings,
    cache_options: CacheOptions,
    prompt_cache: list[Any] | None = None,
) -> Sequence:
    """A sequence on a prefix that no later one will use."""
    prompt = prompt if isinstance(prompt, Prompt) else Prompt(prompt)
    settings.check_vocabulary(prompt.tokens, decoder.target.parts.vocab_size)
    if prompt_cache is not None and any(span.grid_width for span in prompt.spans):
        raise DFlashError(
            "prompt_cache cannot be used with this model's images: they move the positions of all "
            "later tokens, which such a cache does not record. Pass the whole prompt without it."
        )
    prefix = decoder.new_prefix(cache_options, prompt_cache, only_for=settings)
    return decoder.start(prefix, prompt, settings)


def stream_reply(
    decoder: Decoder,
    sequence: Sequence,
    tokenizer: TokenizerWrapper,
    progress: Progress | None = None,
    stream: mx.Stream | None = None,
) -> Generator[GenerationResponse, None, None]:
    """The sequence's responses, with the weights wired and a caller's cache completed."""
    with wired_limit(decoder.model, decoder.drafter):
        decoder.streaming.add(sequence.prefix)
        try:
            with closing(responses(decoder, sequence, tokenizer, progress, stream)) as each:
                for response in each:
                    if response.finish_reason:
                        break
                    yield response
        finally:
            decoder.streaming.discard(sequence.prefix)
            if sequence.prefix.facts.is_callers:
                with mx.stream(stream or mx.default_device()):
                    decoder.complete(sequence)
            decoder.save_costs()
    # After the cache is complete, for callers who stop reading at the finish reason.
    yield response


def wrapped(tokenizer: Any) -> TokenizerWrapper:
    return tokenizer if isinstance(tokenizer, TokenizerWrapper) else TokenizerWrapper(tokenizer)


def prompt_tokens(prompt: str | list[int] | mx.array, tokenizer: TokenizerWrapper) -> list[int]:
    if isinstance(prompt, str):
        check_utf8("The prompt", prompt)
        prompt = encode_raw(tokenizer, prompt)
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
