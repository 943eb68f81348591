"""Closes a model's reasoning for it, so that it answers: at a budget, or at an end token."""

from dataclasses import dataclass, replace
from typing import Any

from ..decoding.settings import Settings
from .events import Reasoning
from .reading.format import ReplyFormat, ReplyReader


@dataclass(frozen=True)
class ReasoningRules:
    budget: int | None = None  # tokens; None for any number
    closes_at_end_token: bool = True

    def applied_to(
        self,
        settings: Settings,
        reply_format: ReplyFormat,
        prompt_text: str,
        tools: list[dict[str, Any]] | None = None,
    ) -> Settings:
        """The settings for the reply to this prompt, under these rules."""
        if not reply_format.reasons or (self.budget is None and not self.closes_at_end_token):
            return settings
        # Under a grammar, a call that the reasoning holds has not been checked, and is not made.
        known = None if settings.grammar else tools
        return replace(
            settings,
            steering=lambda: _Closer(self, reply_format, reply_format.reader(prompt_text, known)),
        )


class _Closer:
    """A `Steering` for one reply. It reads along, up to the start of the answer."""

    def __init__(
        self, rules: ReasoningRules, reply_format: ReplyFormat, reader: ReplyReader
    ) -> None:
        self._rules, self._format, self._reader = rules, reply_format, reader
        self._queued: list[int] = []  # what is left of a closing that has begun
        self._closings = 0
        self._last_text = "\n"  # a prompt opens the reasoning on a line of its own
        self._has_answer = False
        self.catches_end_token = rules.closes_at_end_token

    @property
    def forced(self) -> int | None:
        if self._queued:
            return self._queued[0]
        budget = self._rules.budget
        if budget is None or not self._is_open or self._reader.reasoning_tokens < budget:
            return None
        return None if self._reader.is_inside_a_character else self._closing()[0]

    @property
    def instead_of_end(self) -> int | None:
        if self.catches_end_token and self._is_open and not self._reader.holds_whole_calls:
            return self._closing()[0]
        return None

    def advance(self, token: int, replaced_an_end: bool) -> None:
        if self._has_answer:
            return
        if not self._queued and (replaced_an_end or self.forced is not None):
            self.catches_end_token &= not replaced_an_end
            self._queued = self._closing()
            self._closings += 1
        del self._queued[:1]
        self._last_text = self._format.spelling.text(token)
        events = self._reader.feed(token)
        self._has_answer = not self._queued and any(not isinstance(e, Reasoning) for e in events)

    @property
    def _is_open(self) -> bool:
        return self._reader.is_reasoning and not self._has_answer

    def _closing(self) -> list[int]:
        text = self._format.layout.closing(self._last_text, is_repeated=self._closings > 0)
        return list(self._format.spelling.encode(text))
