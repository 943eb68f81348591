"""Counts and times: of one choice as it runs, and of a whole request."""

from dataclasses import dataclass
from typing import NamedTuple

from pydantic import BaseModel

from dflash2_mlx.engine.job import Emitted


class Counts(NamedTuple):
    """A request's tokens."""

    prompt: int
    cached: int  # of the prompt's
    written: int
    reasoning: int  # of those written
    accepted: int  # drafts
    rejected: int


class Timings(BaseModel):
    queue_seconds: float
    prompt_seconds: float
    generation_seconds: float
    tokens_per_second: float
    acceptance_length: float


class Totals(NamedTuple):
    counts: Counts
    timings: Timings | None  # None before the first token


class Drafting(BaseModel):
    from_draft: bool
    tokens_per_second: float
    acceptance_length: float


@dataclass
class Tally:
    prompt: int
    cached: int = 0
    tokens: int = 0  # the end token too
    reasoning: int = 0
    accepted: int = 0
    rejected: int = 0
    blocks: int = 0
    started_at: float = 0.0
    first_at: float = 0.0
    last_at: float = 0.0

    def count_block(self, rejected: int, now: float) -> None:
        self.blocks += 1
        self.rejected += rejected
        self.first_at, self.last_at = self.first_at or now, now

    def count_token(self, token: Emitted) -> None:
        self.tokens += 1
        self.accepted += token.from_draft

    def drafting(self, from_draft: bool) -> Drafting:
        rate, acceptance = _rates([self])
        return Drafting(from_draft=from_draft, tokens_per_second=rate, acceptance_length=acceptance)


def counts(tallies: list[Tally], n: int) -> Counts:
    """Each prompt has `n` tallies in a row, and counts once."""
    prompts = [tallies[start : start + n] for start in range(0, len(tallies), n)]
    return Counts(
        prompt=sum(choices[0].prompt for choices in prompts),
        cached=sum(min(tally.cached for tally in choices) for choices in prompts),
        written=sum(tally.tokens for tally in tallies),
        reasoning=sum(tally.reasoning for tally in tallies),
        accepted=sum(tally.accepted for tally in tallies),
        rejected=sum(tally.rejected for tally in tallies),
    )


def timings(tallies: list[Tally], submitted_at: float) -> Timings | None:
    """A request's rates and times, or None before its first token."""
    if not (begun := [tally for tally in tallies if tally.blocks]):
        return None
    started_at = min(tally.started_at for tally in begun)
    rate, acceptance = _rates(begun)
    return Timings(
        queue_seconds=round(started_at - submitted_at, 4),
        prompt_seconds=round(min(tally.first_at for tally in begun) - started_at, 4),
        generation_seconds=round(_generation_seconds(begun), 4),
        tokens_per_second=rate,
        acceptance_length=acceptance,
    )


def _rates(tallies: list[Tally]) -> tuple[float, float]:
    """Tokens a second, and a cycle. A first token comes from the prompt's pass, and is left out."""
    tokens = sum(max(tally.tokens - 1, 0) for tally in tallies)
    cycles = sum(tally.blocks - 1 for tally in tallies)
    if not cycles:
        return 0.0, 0.0
    return round(tokens / max(_generation_seconds(tallies), 1e-9), 2), round(tokens / cycles, 3)


def _generation_seconds(tallies: list[Tally]) -> float:
    return max(tally.last_at for tally in tallies) - min(tally.first_at for tally in tallies)
