"""The options of one generation, checked once."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Literal, get_args

from ..checks import MAX_BLOCK_SIZE, whole_number
from ..errors import DFlashError
from ..sampling.acceptance import SamplerFunction
from ..sampling.grammar import Grammar
from ..sampling.processors import Processor, StatelessProcessor
from ..sampling.sampler import Sampler
from ..sampling.steering import Steering

BlockSize = int | Literal["auto"]
ProposalKind = Literal["walk", "tree", "auto", "copy"]

MAX_TREE_ROWS = 64


@dataclass(frozen=True)
class Settings:
    block_size: BlockSize = 1
    proposal: ProposalKind | None = None  # None for the block size's usual one
    max_tokens: int = -1  # -1 for no limit
    sampler: SamplerFunction | None = None
    processors: Sequence[Processor] = ()
    end_tokens: frozenset[int] = frozenset()
    prefill_step_size: int = 2048
    grammar: Grammar | None = None
    steering: Callable[[], Steering] | None = None  # makes each sequence its own

    def __post_init__(self) -> None:
        if self.proposal not in (None, *get_args(ProposalKind)):
            raise DFlashError(
                f'proposal must be "walk", "tree", "auto" or "copy", not {self.proposal!r}.'
            )
        if self.block_size == 1 and self.proposal == "tree":
            raise DFlashError("A tree needs a drafter, and a block_size above 1.")
        if self.block_size != "auto" and self.proposal in ("tree", "auto"):
            whole_number("With a tree, block_size", self.block_size, 1, MAX_TREE_ROWS)
        whole_number("prefill_step_size", self.prefill_step_size)
        if self.max_tokens != -1:
            whole_number("max_tokens, unless -1 for no limit,", self.max_tokens)
        if self.sampler is not None and not callable(self.sampler):
            raise DFlashError("sampler must be callable, like the result of `make_sampler`.")
        if not all(map(callable, self.processors)):
            raise DFlashError("logits_processors must be a list of callables.")

    @property
    def proposal_kind(self) -> ProposalKind:
        return self.proposal or ("auto" if self.block_size == "auto" else "walk")

    @property
    def is_fixed_walk(self) -> bool:
        """Whether every block is one walk of one size, which never needs to reach the host."""
        return self.block_size != "auto" and self.proposal_kind == "walk"

    @property
    def most_drafts(self) -> int:
        return (MAX_TREE_ROWS if self.block_size == "auto" else self.block_size) - 1

    def within(self, context_limit: int | None, used: int) -> "Settings":
        """These settings, with `max_tokens` cut to what the context has left after `used`
        tokens."""
        if context_limit is None:
            return self
        left = context_limit - used
        if left < 1:
            raise DFlashError(
                f"The prompt has {used:,} tokens, and the model's context holds "
                f"{context_limit:,}, reply included. Shorten the prompt."
            )
        return replace(self, max_tokens=left if self.max_tokens < 0 else min(self.max_tokens, left))

    def check_vocabulary(self, prompt: list[int], vocab_size: int) -> None:
        """Refuses token ids past the vocabulary, for which MLX would read stray memory."""
        _check_ids("The prompt", prompt, vocab_size)
        if isinstance(self.sampler, Sampler):
            _check_ids("xtc_special_tokens", self.sampler.xtc_special_tokens, vocab_size)
        for processor in self.processors:
            if isinstance(processor, StatelessProcessor):
                _check_ids("logit_bias", processor.named_tokens, vocab_size)


def requested_block_size(block_size: BlockSize | None, num_draft_tokens: int | None) -> BlockSize:
    if num_draft_tokens is None:
        if block_size in (None, "auto"):
            return "auto"
        return whole_number('block_size, unless "auto",', block_size, 1, MAX_BLOCK_SIZE)
    rows = 1 + whole_number("num_draft_tokens", num_draft_tokens, 0, MAX_BLOCK_SIZE - 1)
    if block_size not in (None, "auto", rows):
        raise DFlashError(
            f"num_draft_tokens {num_draft_tokens} means a block of {rows}, "
            f"but block_size is {block_size}. Give only one of them."
        )
    return rows


def _check_ids(name: str, tokens: Iterable[int], vocab_size: int) -> None:
    for token in tokens:
        if not 0 <= token < vocab_size:
            raise DFlashError(
                f"{name} has token id {token}, but the model's ids are 0 to {vocab_size - 1}. "
                "Use the model's own tokenizer."
            )
