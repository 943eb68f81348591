"""A loaded model as the HTTP side sees it, and the defaults that a request's own fields beat.

Nothing here holds an MLX array.
"""

from dataclasses import asdict, dataclass, field, replace
from hashlib import blake2b
from typing import Any, NamedTuple

from mlx_lm.tokenizer_utils import TokenizerWrapper

from dflash2_mlx.chat.infill import infill_of
from dflash2_mlx.chat.reading.call_format import CallFormat
from dflash2_mlx.chat.reading.format import reply_format
from dflash2_mlx.chat.reasoning import ReasoningRules
from dflash2_mlx.chat.template import ChatTemplate
from dflash2_mlx.decoding.exactness import Exactness
from dflash2_mlx.decoding.settings import Settings
from dflash2_mlx.engine.loop import Engine
from dflash2_mlx.images.reader import ImageReader
from dflash2_mlx.sampling.grammar import GrammarCompiler
from dflash2_mlx.sampling.processors import Processor, make_logits_processors, reply_penalties
from dflash2_mlx.sampling.sampler import Sampler, make_sampler

from .ask import Tuning, Weights

# mlx-lm reads a top-p of 0 as no filter, and OpenAI as the best token alone.
_GREEDY_TOP_P = 1e-6


@dataclass(frozen=True)
class Defaults:
    settings: Settings = field(default_factory=lambda: Settings("auto"))
    sampler: Sampler = field(default_factory=make_sampler)
    repetition_penalty: float | None = None
    repetition_context_size: int = 20
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    template_variables: dict[str, Any] = field(default_factory=dict)  # the effort too
    reasoning: ReasoningRules = field(default_factory=ReasoningRules)
    exactness: Exactness = field(default_factory=Exactness)

    def reasoning_for(self, budget: int | None) -> ReasoningRules:
        if budget is None:
            return self.reasoning
        return replace(self.reasoning, budget=None if budget < 0 else budget)

    def settings_for(
        self, tuning: Tuning, max_tokens: int | None, prompt_length: int, choice: int
    ) -> Settings:
        block_size = tuning.block_size or self.settings.block_size
        settings = replace(
            self.settings,
            block_size=block_size,
            proposal=None if block_size == 1 else self.settings.proposal,
            max_tokens=_first(max_tokens, self.settings.max_tokens),
            sampler=self._sampler(tuning, choice),
            processors=self._processors(tuning, prompt_length),
            exact=_first(tuning.exact, self.settings.exact),
        )
        return self.exactness.granted(settings)

    def _sampler(self, tuning: Tuning, choice: int) -> Sampler:
        values = asdict(self.sampler) | tuning.model_dump(
            include={"top_p", "top_k", "min_p", "xtc_probability", "xtc_threshold", "seed"},
            exclude_none=True,
        )
        values["temp"] = _first(tuning.temperature, self.sampler.temp)
        if tuning.top_p is not None and tuning.top_p < _GREEDY_TOP_P:
            values["temp"] = 0
        if choice and values["seed"] is not None:
            # Not seed + choice, which would repeat the choices of the neighbouring seeds.
            digest = blake2b(f"{values['seed'] % 2**64} {choice}".encode(), digest_size=8).digest()
            values["seed"] = int.from_bytes(digest)
        return make_sampler(**values)

    def _processors(self, tuning: Tuning, prompt_length: int) -> list[Processor]:
        repetition = _first(tuning.repetition_penalty, self.repetition_penalty)
        return [
            *make_logits_processors(
                tuning.logit_bias,
                None if repetition == 1 else repetition,
                _first(tuning.repetition_context_size, self.repetition_context_size),
            ),
            *reply_penalties(
                prompt_length,
                _first(tuning.presence_penalty, self.presence_penalty),
                _first(tuning.frequency_penalty, self.frequency_penalty),
                tuning.presence_context_size or 0,
                tuning.frequency_context_size or 0,
            ),
        ]


def _first(*values: Any) -> Any:
    return next((value for value in values if value is not None), None)


class Abilities(NamedTuple):
    """What a model can do. It is kept when the model is unloaded."""

    max_context: int
    reasoning_efforts: list[str]  # those that its template tells apart, lowest first
    default_reasoning_effort: str | None  # None for the template's own
    may_draft: bool  # whether a request can have drafts
    drafts: bool  # whether one has them if it names no block_size
    reads_images: bool
    calls_tools: bool
    reasons: bool
    fills_in: bool  # the middle, before a suffix


class Served:
    def __init__(
        self,
        engine: Engine,
        tokenizer: TokenizerWrapper,
        max_context: int,
        name: str = "dflash2",
        defaults: Defaults | None = None,
        images: ImageReader | None = None,
        call_format: CallFormat | None = None,
        weights: Weights | None = None,
    ) -> None:
        defaults, images = defaults or Defaults(), images or ImageReader()
        self.engine, self.name, self.tokenizer = engine, name, tokenizer
        self.max_context, self.max_jobs = max_context, engine.max_jobs
        self.may_draft = engine.has_drafter or defaults.settings.proposal == "copy"
        self.defaults = defaults
        self.template = ChatTemplate(tokenizer, defaults.template_variables, max_context, images)
        self.format = reply_format(tokenizer, call_format)
        self.infill = infill_of(self.format.spelling.added)
        self.grammars = GrammarCompiler(tokenizer, engine.vocab_size)
        self.weights = weights or Weights()

    @property
    def abilities(self) -> Abilities:
        return Abilities(
            self.max_context,
            self.template.effort.distinct,
            self.template.variables.get("reasoning_effort"),
            self.may_draft,
            self.may_draft and self.defaults.settings.block_size != 1,
            self.template.image_fault is None,
            self.format.tools_fault is None,
            self.format.reasons,
            self.infill is not None,
        )
