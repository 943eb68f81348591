"""A request's settings: its own fields first, then the server's defaults."""

from dataclasses import asdict, dataclass, field, replace
from hashlib import blake2b
from typing import Any

from dflash2_mlx.decoding.settings import Settings
from dflash2_mlx.sampling.processors import Processor, make_logits_processors, reply_penalties
from dflash2_mlx.sampling.sampler import Sampler, make_sampler

from .errors import invalid
from .requests import GenerationRequest

# mlx-lm reads a top-p of 0 as no filter, and OpenAI as the best token alone.
_GREEDY_TOP_P = 1e-6


@dataclass(frozen=True)
class Defaults:
    settings: Settings = field(default_factory=lambda: Settings("auto", prefill_step_size=512))
    sampler: Sampler = field(default_factory=make_sampler)
    repetition_penalty: float | None = None
    repetition_context_size: int = 20
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    template_variables: dict[str, Any] = field(default_factory=dict)  # the effort too

    def settings_for(self, request: GenerationRequest, prompt_length: int, choice: int) -> Settings:
        block_size = request.block_size or self.settings.block_size
        limit = _first(request.max_completion_tokens, request.max_tokens, self.settings.max_tokens)
        if limit == 0:
            name = "max_completion_tokens" if request.max_completion_tokens == 0 else "max_tokens"
            raise invalid(name, f"{name} must be at least 1, or -1 for no limit.")
        return replace(
            self.settings,
            block_size=block_size,
            proposal=None if block_size == 1 else self.settings.proposal,
            max_tokens=limit,
            sampler=self._sampler(request, choice),
            processors=self._processors(request, prompt_length),
        )

    def _sampler(self, request: GenerationRequest, choice: int) -> Sampler:
        values = asdict(self.sampler) | request.model_dump(
            include={"top_p", "top_k", "min_p", "seed"}, exclude_none=True
        )
        values["temp"] = _first(request.temperature, self.sampler.temp)
        if request.top_p is not None and request.top_p < _GREEDY_TOP_P:
            values["temp"] = 0
        if choice and values["seed"] is not None:
            # Not seed + choice, which would repeat the choices of the neighbouring seeds.
            digest = blake2b(f"{values['seed'] % 2**64} {choice}".encode(), digest_size=8).digest()
            values["seed"] = int.from_bytes(digest)
        return make_sampler(**values)

    def _processors(self, request: GenerationRequest, prompt_length: int) -> list[Processor]:
        repetition = _first(request.repetition_penalty, self.repetition_penalty)
        return [
            *make_logits_processors(
                request.logit_bias,
                None if repetition == 1 else repetition,
                self.repetition_context_size,
            ),
            *reply_penalties(
                prompt_length,
                _first(request.presence_penalty, self.presence_penalty),
                _first(request.frequency_penalty, self.frequency_penalty),
            ),
        ]


def _first(*values: Any) -> Any:
    return next((value for value in values if value is not None), None)
