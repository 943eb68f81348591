"""The rules that turn a verified block into tokens with exactly the target's distribution.

Each works in two steps, so that a whole batch shares one wait. `pick` builds the graph of the
target's choices. Once that is evaluated, `accept` yields the accepted drafts, then one token of the
target's own. Both take the tokens so far, which end with the anchor.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import mlx.core as mx
import numpy as np
from mlx_lm.sample_utils import greedy_sampler

from ..target.block import Block
from .noise import Noise
from .processors import Processor, StatelessProcessor, process_rows
from .sampler import Sampler

# logprobs `[1, vocab]` to a token `[1]`
SamplerFunction = Callable[[mx.array], mx.array]


class Token(NamedTuple):
    id: int
    logits: mx.array  # [vocab]: after the processors, before the sampler's filters
    row: int | None = None  # its row in the block, if it was a draft


class Picks(NamedTuple):
    tokens: mx.array  # the target's own: for each row that was looked at, the token after it
    logits: mx.array  # [those rows, vocab], after the processors
    accepted: mx.array | None = None  # rejection counts the drafts it keeps, and picks one token


@dataclass(frozen=True)
class Match:
    """Follows the drafts while they equal the target's own picks.

    It needs no q, so it takes any chain or tree. Sampling uses noise that the drafter shares.
    """

    sampler: SamplerFunction
    processors: Sequence[Processor]
    noise: Noise

    @property
    def temperature(self) -> float | None:
        """The sampler's temperature, or None for a caller's own sampler, which hides it."""
        if isinstance(self.sampler, Sampler):
            return self.sampler.temp
        return 0.0 if self.sampler is greedy_sampler else None

    def draft_noise(self, candidates: mx.array, position: int) -> mx.array:
        """The noise for a lattice's `candidates`, whose first row stands at `position`."""
        return self.noise.shared_gumbel(candidates, range(position, position + len(candidates)))

    def pick(self, tokens: list[int], block: Block) -> Picks:
        return self._pick_after(range(block.rows), tokens, block, block.logits)

    def accept(self, tokens: list[int], block: Block, picks: Picks) -> Iterator[Token]:
        own, rows = np.array(picks.tokens).tolist(), [0]
        while (row := block.child(rows[-1], own[rows[-1]])) is not None:
            rows.append(row)
        ids = (own[row] for row in rows)
        return map(Token, ids, _copied_rows(picks.logits, rows), [*rows[1:], None])

    def _pick_after(
        self, rows: Sequence[int], tokens: list[int], block: Block, logits: mx.array
    ) -> Picks:
        """The target's token after each of `rows`, whose logits are `logits`."""
        paths = [block.paths[row] for row in rows]
        if block.allowed is not None:
            logits = _masked(logits, mx.array(block.allowed[list(rows)]))
        logits = process_rows(self.processors, tokens, block.drafts, paths, logits)
        if self.temperature == 0:
            return Picks(mx.argmax(logits, axis=-1), logits)
        if isinstance(self.sampler, Sampler):
            positions = [len(tokens) + len(path) for path in paths]
            return Picks(self.sampler.pick(logits, self.noise, positions), logits)
        return Picks(self.sampler(normalised(logits)), logits)


class MatchInTurn(Match):
    """The match rule for a caller's own functions. They may have state, so they see only rows that
    are emitted, which takes a wait for each accepted draft."""

    def pick(self, tokens: list[int], block: Block) -> Picks:
        return self._pick_after([0], tokens, block, block.logits[:1])

    def accept(self, tokens: list[int], block: Block, picks: Picks) -> Iterator[Token]:
        row: int | None = 0
        while row is not None:
            if row:
                picks = self._pick_after([row], tokens, block, block.logits[row : row + 1])
                mx.eval(picks.tokens)
            row = block.child(row, own := int(picks.tokens))
            yield Token(own, _copied_rows(picks.logits, [0])[0], row)


class Rejection(Match):
    """For a chain: keeps draft x with probability min(1, p(x) / q(x)), then draws from what q
    left of p."""

    sampler: Sampler

    def draft_noise(self, candidates: mx.array, position: int) -> mx.array:
        return self.noise.gumbel(candidates.shape)

    def pick(self, tokens: list[int], block: Block) -> Picks:
        if block.rows == 1:
            return super().pick(tokens, block)
        logits = process_rows(self.processors, tokens, block.drafts, block.paths, block.logits)
        p, drafts = self.sampler.probabilities(logits), block.drafts[:, None]
        candidates, q = block.distribution()
        p_draft = mx.take_along_axis(p[:-1], drafts, axis=1)[:, 0]
        q_draft = (q * (candidates == drafts)).sum(axis=1)
        kept = self.noise.uniform(len(drafts)) * q_draft < p_draft
        accepted = mx.argmin(mx.concatenate([kept, mx.array([False])]))

        # The last row has no draft: its q is zero, so what is left is p itself.
        q, candidates = (mx.pad(x, [(0, 1), (0, 0)]) for x in (q, candidates))
        row = p[accepted]
        left = mx.maximum(row.at[candidates[accepted]].subtract(q[accepted]), 0)
        return Picks(self.noise.draw(mx.where(left.sum() > 0, left, row)), logits, accepted)

    def accept(self, tokens: list[int], block: Block, picks: Picks) -> Iterator[Token]:
        count = 0 if picks.accepted is None else int(picks.accepted)
        rows = list(range(count + 1))
        ids = [*np.array(block.drafts).tolist()[:count], int(picks.tokens)]
        return map(Token, ids, _copied_rows(picks.logits, rows), [*rows[1:], None])


def choose_rule(
    sampler: SamplerFunction | None,
    processors: Sequence[Processor],
    fixed_walk: bool,
    start: int = 0,
) -> Match:
    """The rule that accepts the most and is still exact. `fixed_walk` says that the drafts reach
    the target as they were drawn; `start` is the position of the prompt's first token."""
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


def _masked(logits: mx.array, bits: mx.array) -> mx.array:
    """Leaves the tokens whose bit is set. `bits` is `[rows, vocab / 8]`, lowest bit first."""
    each = bits[..., None] & mx.array([1 << bit for bit in range(8)], mx.uint8)
    return mx.where(each.reshape(len(bits), -1)[:, : logits.shape[1]], logits, -mx.inf)


def _copied_rows(logits: mx.array, rows: list[int]) -> list[mx.array]:
    """Those rows, copied so that a response does not keep the refused ones alive. The copies are
    started here, as a lazy array could not be read on another thread."""
    copies = list(logits if len(rows) == len(logits) else logits[mx.array(rows)])
    mx.async_eval(copies)
    return copies


def normalised(logits: mx.array) -> mx.array:
    logits = logits.astype(mx.float32)
    return logits - mx.logsumexp(logits, axis=-1, keepdims=True)
