"""One sequence, advanced a prefill chunk or a cycle at a time."""

import math
from collections.abc import Iterator

import mlx.core as mx

from .acceptance import Token, choose_rule
from .noise import Noise
from .prefix import Prefix, SavedPoint
from .sampling import Sampler
from .settings import Settings

# Attention's buffers change size as the context grows, and MLX would keep the old ones.
_CLEAR_CACHE_EVERY = 256


class Sequence:
    def __init__(
        self, prefix: Prefix, prompt: list[int], settings: Settings, save_at: int | None = None
    ) -> None:
        """`prompt` extends `prefix.tokens`. The point after `save_at` tokens goes to `saved`."""
        self.prefix = prefix
        self.tokens = list(prompt)
        self.prompt_length = len(prompt)
        self.cycles = 0
        self.finish_reason: str | None = None
        self.saved: SavedPoint | None = None
        self._save_at = save_at
        self._settings = settings
        sampler = settings.sampler
        # Only our own sampler draws from the noise; the others leave MLX's random state alone.
        self._noise = Noise(sampler.seed if isinstance(sampler, Sampler) and sampler.temp else 0)
        self._rule = choose_rule(sampler, settings.processors, self._noise)

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.prompt_length

    @property
    def acceptance_length(self) -> float:
        """Tokens per cycle. The first token comes from the prompt's pass, and is left out."""
        return (self.generated - 1) / self.cycles if self.cycles else 0.0

    def advance(self) -> list[Token]:
        """The new tokens: none while the prompt is being read."""
        if len(self.prefix.tokens) == self._save_at:
            self.saved = self.prefix.save()
        if len(self.tokens) - len(self.prefix.tokens) > 1:
            self._prefill()
            return []
        return self._cycle()

    def stop_after(self, count: int) -> None:
        """Takes back the last block's tokens past the first `count` generated."""
        del self.tokens[self.prompt_length + count :]
        self.prefix.cut(len(self.tokens))

    def complete_prefix(self) -> None:
        """Reads the last token too, which leaves the caches ready for whatever follows it."""
        if self.generated and len(self.prefix.tokens) < len(self.tokens):
            self.prefix.verify(self.tokens[-1], mx.array([], mx.uint32))
        self.prefix.settle()

    def _prefill(self) -> None:
        start, anchor = len(self.prefix.tokens), len(self.tokens) - 1
        end = min(start + self._settings.prefill_step_size, anchor)
        if self._save_at is not None and start < self._save_at:
            end = min(end, self._save_at)
        self.prefix.read(self.tokens[start:end], upcoming=anchor - end)
        mx.clear_cache()

    def _cycle(self) -> list[Token]:
        anchor, rule = self.tokens[-1], self._rule
        proposal = self.prefix.propose(anchor, self._drafts(), rule.draft_temperature, self._noise)
        logits = self.prefix.verify(anchor, proposal.tokens)
        emitted = self._commit(rule.accept(self.tokens, proposal, logits))
        if self.prefix.pair and len(proposal.tokens):
            self.prefix.pair.record.count_cycle(len(emitted))
        return emitted

    def _drafts(self) -> int:
        if self.generated == 0:
            return 0  # the prompt's last token
        return int(min(self._settings.block_size - 1, self._tokens_left()))

    def _commit(self, accepted: Iterator[Token]) -> list[Token]:
        """Stops at an end token or the limit, before any later row is looked at or kept."""
        emitted = []
        for token in accepted:
            emitted.append(token)
            if token.id in self._settings.end_tokens:
                self.finish_reason = "stop"
                break
            if len(emitted) == self._tokens_left():
                self.finish_reason = "length"
                break
        self.cycles += self.generated > 0
        self.tokens += [token.id for token in emitted]
        self.prefix.keep([token.id for token in emitted if token.from_draft])
        if self.generated % _CLEAR_CACHE_EVERY < len(emitted):
            mx.clear_cache()
        return emitted

    def _tokens_left(self) -> float:
        limit = self._settings.max_tokens
        return math.inf if limit < 0 else limit - self.generated
