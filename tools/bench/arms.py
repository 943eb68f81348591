"""The loops under comparison, behind one interface."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import mlx_lm
from mlx_lm import sample_utils

from dflash2_mlx.decoding.settings import BlockSize, ProposalKind
from dflash2_mlx.generation import stream_generate
from dflash2_mlx.loading.load import Loaded
from dflash2_mlx.sampling.sampler import make_sampler

# The tokens of one response, and how many cycles have run so far.
Step = tuple[list[int], int]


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
    run: Callable[[list[int], int, Sampling], Iterator[Step]]  # (prompt, max_tokens, sampling)


def plain_arm(loaded: Loaded) -> Arm:
    def run(prompt: list[int], max_tokens: int, sampling: Sampling) -> Iterator[Step]:
        sampler = sample_utils.make_sampler(sampling.temp, top_k=sampling.top_k)
        arguments = (loaded.model, loaded.tokenizer, prompt, max_tokens)
        for response in mlx_lm.stream_generate(*arguments, sampler=sampler):
            yield [response.token], response.generation_tokens - 1

    return Arm("mlx-lm", run)


def our_arm(loaded: Loaded, block_size: BlockSize, proposal: ProposalKind | None = None) -> Arm:
    def run(prompt: list[int], max_tokens: int, sampling: Sampling) -> Iterator[Step]:
        sampler = make_sampler(sampling.temp, top_k=sampling.top_k)
        arguments = (loaded.model, loaded.tokenizer, prompt, max_tokens, loaded.drafter)
        for response in stream_generate(
            *arguments, block_size=block_size, proposal=proposal, sampler=sampler
        ):
            yield [response.token], response.cycles

    return Arm("auto" if block_size == "auto" else f"{proposal or 'walk'} {block_size}", run)
