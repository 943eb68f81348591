"""The loops under comparison, behind one interface."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import mlx_lm

from dflash2_mlx.generation import stream_generate
from dflash2_mlx.loading import Loaded

# The tokens of one response, and how many cycles have run so far.
Step = tuple[list[int], int]


@dataclass(frozen=True)
class Arm:
    name: str
    run: Callable[[list[int], int], Iterator[Step]]  # (prompt, max_tokens)


def plain_arm(loaded: Loaded) -> Arm:
    def run(prompt: list[int], max_tokens: int) -> Iterator[Step]:
        for response in mlx_lm.stream_generate(loaded.model, loaded.tokenizer, prompt, max_tokens):
            yield [response.token], response.generation_tokens - 1

    return Arm("mlx-lm", run)


def our_arm(loaded: Loaded, block_size: int) -> Arm:
    def run(prompt: list[int], max_tokens: int) -> Iterator[Step]:
        for response in stream_generate(
            loaded.model,
            loaded.tokenizer,
            prompt,
            max_tokens,
            loaded.drafter,
            block_size=block_size,
        ):
            yield [response.token], response.cycles

    return Arm(f"dflash2, block {block_size}", run)
