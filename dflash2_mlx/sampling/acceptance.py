"""The rules that turn a verified block into tokens with exactly the target's distribution.

`accept` takes the tokens so far (anchor included), the proposal, and logits `[1 + drafts, vocab]`.
It yields the accepted drafts, then one token of the target's own.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import mlx.core as mx
import numpy as np
from mlx_lm.sample_utils import greedy_sampler

from .noise import Noise
from .processors import Processor, StatelessProcessor, process_rows
from .proposal import Proposal
from .sampler import Sampler

# logprobs `[1, vocab]` to a token `[1]`
SamplerFunction = Callable[[mx.array], mx.array]


class Token(NamedTuple):
    id: int
    logits: mx.array  # [vocab]: after the processors, before the sampler's filters
    row: int | None = None  # its row in the block, if it was a draft


@dataclass(frozen=True)
class Match:
    """Follows the drafts while they equal the target's own picks. One wait.

    It needs no q, so it takes any chain or tree. Sampling uses noise that the drafter shares.
    """

    sampler: SamplerFunction
    processors: Sequence[Processor]
    noise: Noise

    @property
    def temperature(self) -> float | None:
        """None if the sampler is not ours, and hides it."""
        if isinstance(self.sampler, Sampler):
            return self.sampler.temp
        return 0.0 if self.sampler is greedy_sampler else None

    def draft_noise(self, candidates: mx.array, position: int) -> mx.array:
        """For a lattice whose first row chooses the token at `position`."""
        return self.noise.shared_gumbel(candidates, range(position, position + len(candidates)))

    def accept(self, tokens: list[int], proposal: Proposal, logits: mx.array) -> Iterator[Token]:
        picks, logits = self.pick(tokens, proposal, range(len(logits)), logits)
        mx.eval(picks, proposal.tokens)  # the cycle's wait
        own, rows = np.array(picks).tolist(), [0]
        while (row := proposal.child(rows[-1], own[rows[-1]])) is not None:
            rows.append(row)
        return map(Token, (own[row] for row in rows), own_rows(logits, rows), [*rows[1:], None])

    def pick(
        self, tokens: list[int], proposal: Proposal, rows: Sequence[int], logits: mx.array
    ) -> tuple[mx.array, mx.array]:
        """Lazily, the target's token after each of `rows`, and their processed `logits`."""
        paths = [proposal.paths[row] for row in rows]
        if proposal.allowed is not None:
            logits = mx.where(mx.array(proposal.allowed[list(rows)]), logits, -mx.inf)
        logits = process_rows(self.processors, tokens, proposal.tokens, paths, logits)
        if self.temperature == 0:
            return mx.argmax(logits, axis=-1), logits
        if isinstance(self.sampler, Sampler):
            positions = [len(tokens) + len(path) for path in paths]
            return self.sampler.pick(logits, self.noise, positions), logits
        return self.sampler(normalised(logits)), logits


class MatchInTurn(Match):
    """For a caller's own functions. They may have state, so they see only rows that are emitted:
    one wait for each token."""

    def accept(self, tokens: list[int], proposal: Proposal, logits: mx.array) -> Iterator[Token]:
        row: int | None = 0
        while row is not None:
            pick, processed = self.pick(tokens, proposal, [row], logits[row : row + 1])
            mx.eval(pick, proposal.tokens)
            row = proposal.child(row, int(pick))
            yield Token(int(pick), own_rows(processed, [0])[0], row)


class Rejection(Match):
    """For a chain: keeps draft x with probability min(1, p(x) / q(x)), then draws from what q
    left of p. One wait."""

    sampler: Sampler

    def draft_noise(self, candidates: mx.array, position: int) -> mx.array:
        return self.noise.gumbel(candidates.shape)

    def accept(self, tokens: list[int], proposal: Proposal, logits: mx.array) -> Iterator[Token]:
        logits = process_rows(self.processors, tokens, proposal.tokens, proposal.paths, logits)
        p, drafts = self.sampler.probabilities(logits), proposal.tokens[:, None]
        candidates, q = proposal.distribution()
        p_draft = mx.take_along_axis(p[:-1], drafts, axis=1)[:, 0]
        q_draft = (q * (candidates == drafts)).sum(axis=1)
        kept = self.noise.uniform(len(drafts)) * q_draft < p_draft
        accepted = mx.argmin(mx.concatenate([kept, mx.array([False])]))

        # The last row has no draft: its q is zero, so what is left is p itself.
        q, candidates = (mx.pad(x, [(0, 1), (0, 0)]) for x in (q, candidates))
        row = p[accepted]
        left = mx.maximum(row.at[candidates[accepted]].subtract(q[accepted]), 0)
        own = self.noise.draw(mx.where(left.sum() > 0, left, row))

        mx.eval(accepted, own, proposal.tokens)  # the cycle's wait
        rows = list(range(int(accepted) + 1))
        ids = [*np.array(proposal.tokens).tolist()[: int(accepted)], int(own)]
        return map(Token, ids, own_rows(logits, rows), [*rows[1:], None])


def choose_rule(
    sampler: SamplerFunction | None,
    processors: Sequence[Processor],
    fixed_walk: bool,
    start: int = 0,
) -> Match:
    """`fixed_walk` says that the drafts reach the target as they were drawn."""
    sampler = sampler or greedy_sampler
    sampling = sampler if isinstance(sampler, Sampler) and sampler.temp > 0 else None
    # Only our own sampling draws from the noise; the others leave MLX's random state alone.
    noise = Noise(sampling.seed if sampling else 0, start)
    ours = isinstance(sampler, Sampler) or sampler is greedy_sampler
    if not ours or not all(isinstance(each, StatelessProcessor) for each in processors):
        return MatchInTurn(sampler, processors, noise)
    # Rejection accepts a little more of one walk. But it ties the text to the drafts, and is
    # exact only if the number of rows was chosen without looking at them.
    if sampling and sampling.seed is None and fixed_walk:
        return Rejection(sampling, processors, noise)
    return Match(sampler, processors, noise)


def own_rows(logits: mx.array, rows: list[int]) -> list[mx.array]:
    """Copies, so that a response does not keep the refused rows alive. They are started and not
    awaited: a lazy array could not be read on another thread."""
    copies = list(logits if len(rows) == len(logits) else logits[mx.array(rows)])
    mx.async_eval(copies)
    return copies


def normalised(logits: mx.array) -> mx.array:
    logits = logits.astype(mx.float32)
    return logits - mx.logsumexp(logits, axis=-1, keepdims=True)
