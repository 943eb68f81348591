"""The sums of any number of requests."""

from pydantic import BaseModel, Field, computed_field

from .. import limits
from ..reply import Exchange


class Work(BaseModel):
    requests: int = 0
    prompt_tokens: int = 0  # as far as they were read, with the cached ones
    cached_tokens: int = 0
    generated_tokens: int = 0
    drafts: int = 0  # cycles that verified any
    draft_tokens: int = 0
    accepted_tokens: int = 0
    # What the rates are made of. A reply's first token comes from its prompt's pass, not a cycle.
    cycles: int = Field(default=0, exclude=True)
    cycle_tokens: int = Field(default=0, exclude=True)
    cycle_seconds: float = Field(default=0, exclude=True)
    long_prompt_tokens: int = Field(default=0, exclude=True)
    long_prompt_seconds: float = Field(default=0, exclude=True)

    @classmethod
    def of(cls, exchange: Exchange) -> "Work":
        """One request's, so far."""
        counts, tallies = exchange.totals().counts, [each.tally for each in exchange.choices]
        begun = [tally for tally in tallies if tally.blocks]
        long = [tally for tally in begun if tally.prompt - tally.cached > limits.LONG_PROMPT_TOKENS]
        return cls(
            requests=1,
            prompt_tokens=counts.prefilled,
            cached_tokens=counts.cached,
            generated_tokens=counts.written,
            drafts=sum(tally.drafted_blocks for tally in tallies),
            draft_tokens=counts.accepted + counts.rejected,
            accepted_tokens=counts.accepted,
            cycles=sum(tally.blocks - 1 for tally in begun),
            cycle_tokens=sum(max(tally.tokens - 1, 0) for tally in begun),
            cycle_seconds=sum(tally.last_at - tally.first_at for tally in begun),
            long_prompt_tokens=sum(tally.prompt - tally.cached for tally in long),
            long_prompt_seconds=sum(tally.first_at - tally.started_at for tally in long),
        )

    def __add__(self, other: "Work") -> "Work":
        return Work(**{name: value + vars(other)[name] for name, value in vars(self).items()})

    @computed_field
    def tokens_per_second(self) -> float | None:
        """Of one reply. Replies that share their passes are each slower."""
        return _ratio(self.cycle_tokens, self.cycle_seconds)

    @computed_field
    def acceptance_length(self) -> float | None:
        return _ratio(self.cycle_tokens, self.cycles)

    @computed_field
    def saved_seconds(self) -> float | None:
        """How long the cached tokens would have taken to read, at the speed of the long prompts.
        Short ones are slower for each token, and would flatter the cache."""
        return _ratio(self.cached_tokens * self.long_prompt_seconds, self.long_prompt_tokens)


def _ratio(amount: float, unit: float) -> float | None:
    return round(amount / unit, 3) if unit else None
