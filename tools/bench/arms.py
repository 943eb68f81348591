"""The loops under comparison, behind one interface."""

from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import chain, islice
from typing import NamedTuple, TypeGuard

import mlx.nn as nn
import mlx_lm
from mlx_lm import sample_utils
from mlx_lm.generate import BatchGenerator
from mlx_lm.tokenizer_utils import TokenizerWrapper

from dflash2_mlx.decoding.decoder import Decoder
from dflash2_mlx.decoding.sequence import Sequence
from dflash2_mlx.decoding.settings import BlockSize, ProposalKind, Settings
from dflash2_mlx.decoding.stream import cycles
from dflash2_mlx.drafter.model import Drafter
from dflash2_mlx.generation import start_alone, stream_reply
from dflash2_mlx.sampling.sampler import make_sampler
from dflash2_mlx.target.options import CacheOptions

Prompts = list[list[int]]

PLAIN = "mlx-lm"  # the name of the arm that decodes plainly


class Yielded(NamedTuple):
    """What a loop gives at once. Its first step has each prompt's first token, and is not timed."""

    tokens: dict[int, list[int]]  # by the prompt's index
    cycles: int  # so far, summed over the prompts


@dataclass(frozen=True)
class Sampling:
    name: str
    temp: float
    top_k: int


GREEDY = Sampling("greedy", 0.0, 0)
# At temperature 1 the order of the filters does not matter, so every loop has one distribution.
SAMPLED = Sampling("sampled", 1.0, 20)


@dataclass(frozen=True)
class Arm:
    name: str
    run: Callable[[Prompts, int, Sampling], Iterator[Yielded]]  # the number is max_tokens


def is_dflash(drafter: object) -> TypeGuard[Drafter]:
    """Whether the official loop and the dissection of a cycle apply to this drafter."""
    return isinstance(drafter, Drafter) and drafter.config.kind != "DSpark"


def plain_arm(model: nn.Module, tokenizer: TokenizerWrapper) -> Arm:
    def run(prompts: Prompts, max_tokens: int, sampling: Sampling) -> Iterator[Yielded]:
        (prompt,), sampler = prompts, sample_utils.make_sampler(sampling.temp, top_k=sampling.top_k)
        for response in mlx_lm.stream_generate(
            model, tokenizer, prompt, max_tokens, sampler=sampler
        ):
            yield Yielded({0: [response.token]}, response.generation_tokens - 1)

    return Arm(PLAIN, run)


def our_arm(
    decoder: Decoder,
    tokenizer: TokenizerWrapper,
    block_size: BlockSize,
    proposal: ProposalKind | None = None,
    exact: bool = False,
) -> Arm:
    def run(prompts: Prompts, max_tokens: int, sampling: Sampling) -> Iterator[Yielded]:
        (sequence,) = start(
            decoder, tokenizer, prompts, max_tokens, sampling, block_size, proposal, exact
        )
        for response in stream_reply(decoder, sequence, tokenizer):
            yield Yielded({0: [response.token]}, response.cycles)

    if block_size == "auto":
        return Arm(proposal or "auto", run)
    return Arm(f"{proposal or 'walk'} {block_size}", run)


def plain_batch_arm(model: nn.Module, tokenizer: TokenizerWrapper) -> Arm:
    """The generator that `mlx_lm.batch_generate` drives, with all prompts read at once."""

    def run(prompts: Prompts, max_tokens: int, sampling: Sampling) -> Iterator[Yielded]:
        generator = BatchGenerator(
            model,
            stop_tokens=[[token] for token in tokenizer.eos_token_ids],
            sampler=sample_utils.make_sampler(sampling.temp, top_k=sampling.top_k),
            prefill_batch_size=len(prompts),
        )
        with closing(generator):
            generator.insert(prompts, [max_tokens] * len(prompts))
            steps = -len(prompts)
            while responses := generator.next_generated():
                steps += len(responses)
                yield Yielded({each.uid: [each.token] for each in responses}, steps)

    return Arm("mlx-lm batch", run)


def our_batch_arm(
    decoder: Decoder,
    tokenizer: TokenizerWrapper,
    together: bool,
    drafts: bool = True,
    exact: bool = False,
) -> Arm:
    """On `auto` or plainly, with all replies in each cycle, or else with one after another."""

    def run(prompts: Prompts, max_tokens: int, sampling: Sampling) -> Iterator[Yielded]:
        sequences = start(
            decoder, tokenizer, prompts, max_tokens, sampling, "auto" if drafts else 1, exact=exact
        )
        first = islice(cycles(decoder, sequences, len(sequences)), 1)
        unfinished = (sequence for sequence in sequences if not sequence.finish_reason)
        for emitted in chain(first, cycles(decoder, unfinished, len(sequences) if together else 1)):
            tokens = {sequences.index(s): [token.id for token in own] for s, own in emitted.items()}
            yield Yielded(tokens, sum(sequence.cycles for sequence in sequences))

    name = "batch" if together else "one at a time"
    return Arm(name if drafts else f"undrafted {name}", run)


def start(
    decoder: Decoder,
    tokenizer: TokenizerWrapper,
    prompts: Prompts,
    max_tokens: int,
    sampling: Sampling,
    block_size: BlockSize = "auto",
    proposal: ProposalKind | None = None,
    exact: bool = False,
) -> list[Sequence]:
    sampler = make_sampler(sampling.temp, top_k=sampling.top_k)
    settings = Settings(block_size, proposal, max_tokens, sampler, exact=exact)
    settings = settings.for_model(tokenizer, bool(decoder.proposer))
    return [start_alone(decoder, prompt, settings, CacheOptions()) for prompt in prompts]
