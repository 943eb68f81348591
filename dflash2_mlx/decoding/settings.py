"""The options of one generation, checked once."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from inspect import signature
from typing import Any, Literal, get_args

from mlx_lm.tokenizer_utils import TokenizerWrapper

from ..checks import MAX_BLOCK_SIZE, whole_number
from ..errors import BadValue, DFlashError
from ..sampling.acceptance import SamplerFunction
from ..sampling.grammar import Grammar
from ..sampling.processors import Processor, StatelessProcessor, make_logits_processors
from ..sampling.sampler import Sampler, make_sampler
from ..sampling.steering import Steering
from ..target.reading import Chunk

BlockSize = int | Literal["auto"]
ProposalKind = Literal["walk", "tree", "auto", "copy"]
# From the tokens that have been read and the most rows that are wanted, to the chunk that fits.
ChunkPlan = Callable[[int, int], Chunk]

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
    chunk_plan: ChunkPlan | None = None  # None to take memory as it comes
    exact: bool | None = None  # None for exact if the sampler has a seed

    def __post_init__(self) -> None:
        if self.proposal not in (None, *get_args(ProposalKind)):
            raise DFlashError(
                f'proposal must be "walk", "tree", "auto" or "copy", not {self.proposal!r}.'
            )
        if self.block_size == 1 and self.proposal == "tree":
            raise DFlashError("A tree needs a drafter, and a block size above 1.")
        if self.block_size != "auto" and self.proposal in ("tree", "auto"):
            whole_number("With a tree, block_size", self.block_size, 1, MAX_TREE_ROWS)
        whole_number("prefill_step_size", self.prefill_step_size)
        if self.max_tokens != -1:
            whole_number("max_tokens", self.max_tokens, besides="-1 for no limit")
        if self.sampler is not None and not callable(self.sampler):
            raise DFlashError("sampler must be callable, like the result of `make_sampler`.")
        if not all(map(callable, self.processors)):
            raise DFlashError("logits_processors must be a list of callables.")
        if not isinstance(self.exact, bool | None):
            raise BadValue("exact", f"must be True, False or None, not {self.exact!r:.60}.")

    @property
    def is_exact(self) -> bool:
        """Whether the reply must have the same bits, however it is drafted and in any company."""
        if self.exact is None:
            return isinstance(self.sampler, Sampler) and self.sampler.seed is not None
        return self.exact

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

    def chunk_after(self, tokens: int) -> Chunk:
        most = self.prefill_step_size
        return self.chunk_plan(tokens, most) if self.chunk_plan else Chunk(most)

    def for_model(self, tokenizer: TokenizerWrapper, has_drafter: bool) -> "Settings":
        """These settings with a model's end tokens. With nothing to draft from, "auto" means plain
        steps."""
        block_size = self.block_size
        if not has_drafter and self.proposal != "copy":
            if block_size not in ("auto", 1):
                raise DFlashError(
                    f"A block of {block_size} needs a drafter. "
                    'Pass draft_model, or proposal="copy".'
                )
            block_size = 1
        return replace(self, block_size=block_size, end_tokens=frozenset(tokenizer.eos_token_ids))

    def within(self, context_limit: int | None, used: int) -> "Settings":
        """These settings, with `max_tokens` cut to what the context has left after `used`
        tokens."""
        if (left := tokens_left(context_limit, used)) is None:
            return self
        return replace(self, max_tokens=left if self.max_tokens < 0 else min(self.max_tokens, left))

    def check_vocabulary(self, prompt: list[int], vocab_size: int) -> None:
        """Refuses token ids past the vocabulary, for which MLX would read stray memory."""
        _check_ids("The prompt", prompt, vocab_size)
        if isinstance(self.sampler, Sampler):
            _check_ids("xtc_special_tokens", self.sampler.xtc_special_tokens, vocab_size)
        for processor in self.processors:
            if isinstance(processor, StatelessProcessor):
                _check_ids("logit_bias", tuple(processor.bias), vocab_size)


def settings_from(**values: Any) -> Settings:
    """Settings from values that are named as the library's arguments. Others are passed over.

    Without a `sampler` or `logits_processors` among them, those are made from the values too.
    """

    def among(names: Iterable[str]) -> dict[str, Any]:
        return {name: values[name] for name in names if name in values}

    def given_or_made(name: str, make: Callable[..., Any]) -> Any:
        return values[name] if name in values else make(**among(signature(make).parameters))

    processors = given_or_made("logits_processors", make_logits_processors)
    if callable(processors):
        raise DFlashError("logits_processors must be a list. Put the function in one.")
    return Settings(
        requested_block_size(values.get("block_size"), values.get("num_draft_tokens")),
        sampler=given_or_made("sampler", make_sampler),
        processors=tuple(processors or ()),
        **among(["proposal", "max_tokens", "prefill_step_size", "exact"]),
    )


def tokens_left(context_limit: int | None, used: int) -> int | None:
    """The room for a reply, or None if it has no limit. Refuses a prompt that leaves none."""
    if context_limit is not None and used >= context_limit:
        raise DFlashError(
            f"The prompt has {used:,} tokens, and the model's context holds "
            f"{context_limit:,}, reply included. Shorten the prompt."
        )
    return None if context_limit is None else context_limit - used


def requested_block_size(block_size: BlockSize | None, num_draft_tokens: int | None) -> BlockSize:
    if num_draft_tokens is None:
        if block_size in (None, "auto"):
            return "auto"
        return whole_number("block_size", block_size, 1, MAX_BLOCK_SIZE, besides='"auto"')
    rows = 1 + whole_number("num_draft_tokens", num_draft_tokens, 0, MAX_BLOCK_SIZE - 1)
    if block_size not in (None, "auto", rows):
        raise BadValue(
            "num_draft_tokens",
            f"{num_draft_tokens} means a block of {rows}, "
            f"but block_size is {block_size}. Give only one of them.",
        )
    return rows


def _check_ids(name: str, tokens: Iterable[int], vocab_size: int) -> None:
    for token in tokens:
        if not 0 <= token < vocab_size:
            raise DFlashError(
                f"{name} has token id {token}, but the model's ids are 0 to {vocab_size - 1}. "
                "Use the model's own tokenizer."
            )
