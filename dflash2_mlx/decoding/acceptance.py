"""The rules that turn a verified block into tokens with exactly the target's distribution.

Each takes the tokens so far (anchor included), the proposal, and logits `[1 + drafts, vocab]`.
It yields the accepted drafts, then one token of the target's own.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import mlx.core as mx
from mlx_lm.sample_utils import greedy_sampler

from .noise import Noise
from .processors import Processor, StatelessProcessor, process
from .proposal import Proposal
from .sampling import Sampler

# logprobs `[1, vocab]` to a token `[1]`
SamplerFunction = Callable[[mx.array], mx.array]


class Token(NamedTuple):
    id: int
    logprobs: mx.array  # [vocab] float32: after the processors, before the sampler's filters
    from_draft: bool


class Rule(Protocol):
    @property
    def draft_temperature(self) -> float: ...

    def accept(
        self, tokens: list[int], proposal: Proposal, logits: mx.array
    ) -> Iterator[Token]: ...


def choose_rule(
    sampler: SamplerFunction | None, processors: Sequence[Processor], noise: Noise
) -> Rule:
    stateless = all(isinstance(processor, StatelessProcessor) for processor in processors)
    if isinstance(sampler, Sampler) and sampler.temp > 0:
        if stateless:
            return Rejection(sampler, processors, noise)
        return MatchInTurn(lambda row: noise.draw(sampler.probabilities(row)), processors)
    if sampler is None or sampler is greedy_sampler or isinstance(sampler, Sampler):
        return Greedy(processors) if stateless else MatchInTurn(greedy_sampler, processors)
    return MatchInTurn(sampler, processors)


@dataclass(frozen=True)
class Greedy:
    """Follows the drafts while they equal the target's best token. One wait."""

    processors: Sequence[Processor]
    draft_temperature = 0.0

    def accept(self, tokens: list[int], proposal: Proposal, logits: mx.array) -> Iterator[Token]:
        logprobs = _all_logprobs(self.processors, tokens, proposal, logits)
        best = mx.argmax(logprobs, axis=-1)
        accepted = _leading(best[:-1] == proposal.tokens)
        return _read_back(proposal, accepted, best[accepted], logprobs)


@dataclass(frozen=True)
class Rejection:
    """Keeps draft x with probability min(1, p(x) / q(x)), then draws from what q left of p.
    One wait."""

    sampler: Sampler
    processors: Sequence[Processor]
    noise: Noise

    @property
    def draft_temperature(self) -> float:
        return self.sampler.temp

    def accept(self, tokens: list[int], proposal: Proposal, logits: mx.array) -> Iterator[Token]:
        logprobs = _all_logprobs(self.processors, tokens, proposal, logits)
        p = self.sampler.probabilities(logprobs)
        drafts = proposal.tokens[:, None]
        if len(drafts) == 0:
            return _read_back(proposal, mx.array(0), self.noise.draw(p[0]), logprobs)

        p_draft = mx.take_along_axis(p[:-1], drafts, axis=1)[:, 0]
        q_draft = (proposal.q * (proposal.candidates == drafts)).sum(axis=1)
        accepted = _leading(self.noise.uniform(len(drafts)) * q_draft < p_draft)

        # The last row has no draft: its q is zero, so what is left is p itself.
        q, candidates = (mx.pad(x, [(0, 1), (0, 0)]) for x in (proposal.q, proposal.candidates))
        row = p[accepted]
        left = mx.maximum(row.at[candidates[accepted]].subtract(q[accepted]), 0)
        own = self.noise.draw(mx.where(left.sum() > 0, left, row))
        return _read_back(proposal, accepted, own, logprobs)


@dataclass(frozen=True)
class MatchInTurn:
    """Follows the drafts while they equal the target's own pick, for any callables.

    Those may have state, so they see only rows that are emitted: one wait for each token.
    """

    sampler: SamplerFunction
    processors: Sequence[Processor]
    draft_temperature = 0.0

    def accept(self, tokens: list[int], proposal: Proposal, logits: mx.array) -> Iterator[Token]:
        history = _history(tokens if self.processors else [], proposal)
        for row in range(len(logits)):
            logprobs = _normalised(_processed_row(self.processors, history, logits, row))
            pick, flat = self.sampler(logprobs), logprobs.reshape(-1)
            mx.eval(pick, flat, proposal.tokens)
            drafts: Any = proposal.tokens.tolist()
            token = int(pick)
            matched = drafts[row : row + 1] == [token]
            yield Token(token, flat, from_draft=matched)
            if not matched:
                return


def _all_logprobs(
    processors: Sequence[Processor], tokens: list[int], proposal: Proposal, logits: mx.array
) -> mx.array:
    if processors:
        history = _history(tokens, proposal)
        rows = [_processed_row(processors, history, logits, row) for row in range(len(logits))]
        logits = mx.concatenate(rows)
    return _normalised(logits)


def _history(tokens: list[int], proposal: Proposal) -> mx.array:
    return mx.concatenate([mx.array(tokens, mx.int32), proposal.tokens.astype(mx.int32)])


def _processed_row(
    processors: Sequence[Processor], history: mx.array, logits: mx.array, row: int
) -> mx.array:
    """`[1, vocab]`. The processors see the tokens up to this row's own, and no later draft."""
    later = len(logits) - 1 - row
    seen = history[: len(history) - later]
    return process(processors, seen, logits[row : row + 1].astype(mx.float32))


def _normalised(logits: mx.array) -> mx.array:
    logits = logits.astype(mx.float32)
    return logits - mx.logsumexp(logits, axis=-1, keepdims=True)


def _leading(agrees: mx.array) -> mx.array:
    """How many are true before the first false."""
    return mx.argmin(mx.concatenate([agrees, mx.array([False])]))


def _read_back(
    proposal: Proposal, accepted: mx.array, own: mx.array, logprobs: mx.array
) -> Iterator[Token]:
    rows = list(logprobs)
    mx.eval(accepted, own, proposal.tokens, rows)  # the cycle's one wait
    drafts: Any = proposal.tokens.tolist()
    count = int(accepted)
    for draft, row in zip(drafts[:count], rows, strict=False):
        yield Token(draft, row, from_draft=True)
    yield Token(int(own), rows[count], from_draft=False)
