"""The rules that turn a verified block into tokens with exactly the target's distribution.

Each works in two steps, so that a whole batch shares one wait. First the graph of the target's
choices is built, as a rule by `pick_together`. Once that is evaluated, `accept` yields the accepted
drafts, then one token of the target's own. Both take the tokens so far, which end with the anchor.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import mlx.core as mx
import numpy as np
from mlx_lm.sample_utils import greedy_sampler

from ..target.block import Block
from .guide import masked
from .noise import Noise
from .processors import Processor, StatelessProcessor, process_row
from .sampler import Sampler, support_of

# logprobs `[1, vocab]` to a token `[1]`
SamplerFunction = Callable[[mx.array], mx.array]


class Picks(NamedTuple):
    """The target's choices for some rows, which several sequences may share."""

    tokens: mx.array  # [rows]: for each, the target's own token after it
    logits: mx.array  # [rows, vocab]: after the processors, before the sampler's filters
    first: int = 0  # where this sequence's rows begin


class Token(NamedTuple):
    id: int
    among: mx.array  # the logits of its `Picks`
    row: int | None = None  # its row in the block, if it was a draft
    place: int = 0  # in `among`

    @property
    def logits(self) -> mx.array:
        """`[vocab]`. It is lazy, and keeps all of `among` alive."""
        return self.among[self.place]


@dataclass(frozen=True)
class Rule:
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


class Match(Rule):
    """Follows the drafts while they equal the target's own picks.

    It needs no q, so it takes any chain or tree. Sampling uses noise that the drafter shares.
    """

    def accept(self, tokens: list[int], block: Block, picks: Picks) -> Iterator[Token]:
        own = np.array(picks.tokens).tolist()
        row: int | None = 0
        while row is not None:
            place = picks.first + row
            row = block.child(row, own[place])
            yield Token(own[place], picks.logits, row, place)


class Rejection(Match):
    """For a chain: the pick is draft x with probability min(1, p(x) / q(x)), and else a draw from
    what q left of p. That draw must not share the drafter's noise."""

    def draft_noise(self, candidates: mx.array, position: int) -> mx.array:
        return self.noise.gumbel(candidates.shape)


class MatchInTurn(Rule):
    """The match rule for a caller's own functions. They may have state, so they see only rows that
    are emitted, which takes a wait for each accepted draft."""

    def pick(self, tokens: list[int], block: Block, row: int = 0) -> Picks:
        """The target's token after one row."""
        path, logits = block.paths[row], block.logits[row : row + 1]
        if block.allowed is not None:
            logits = masked(logits, [(block.allowed[row : row + 1], 1)])
        if self.processors:
            drafts = np.array(block.drafts)[path].tolist() if path else []
            logits = process_row(self.processors, tokens + drafts, logits)
        if self.temperature == 0:
            return Picks(mx.argmax(logits, axis=-1), logits)
        if isinstance(self.sampler, Sampler):
            support = support_of([self.sampler], logits)
            noise = self.noise.shared_gumbel(support.ids, [len(tokens) + len(path)])
            return Picks(support.best_with(noise), logits)
        return Picks(self.sampler(normalised(logits)).reshape(1), logits)

    def accept(self, tokens: list[int], block: Block, picks: Picks) -> Iterator[Token]:
        row: int | None = 0
        while row is not None:
            if row:
                mx.eval(picks := self.pick(tokens, block, row))
            row = block.child(row, own := int(picks.tokens))
            yield Token(own, picks.logits, row)


def choose_rule(
    sampler: SamplerFunction | None,
    processors: Sequence[Processor],
    may_reject: bool,
    start: int = 0,
) -> Match | MatchInTurn:
    """The rule that accepts the most and keeps the distribution. `may_reject` says that the drafts
    reach the target as they were drawn, and that the text may depend on them. `start` is the
    position of the prompt's first token."""
    sampler = sampler or greedy_sampler
    sampling = sampler if isinstance(sampler, Sampler) and sampler.temp > 0 else None
    # Only our own sampling draws from the noise; the others leave MLX's random state alone.
    noise = Noise(sampling.seed if sampling else 0, start)
    ours = isinstance(sampler, Sampler) or sampler is greedy_sampler
    if not ours or not all(isinstance(each, StatelessProcessor) for each in processors):
        return MatchInTurn(sampler, processors, noise)
    # Rejection accepts a little more of one walk. But it ties the text to the drafts, and is
    # exact only if the number of rows was chosen without looking at them.
    if sampling and sampling.seed is None and may_reject:
        return Rejection(sampling, processors, noise)
    return Match(sampler, processors, noise)


def copied_logits(tokens: list[Token]) -> list[mx.array]:
    """Those of one cycle's tokens, copied so that a response does not keep refused rows alive. They
    are started here, as a lazy array could not be read on another thread."""
    among = tokens[0].among
    if len(among) > len(tokens):
        copies = list(among[mx.array([token.place for token in tokens])])
    else:
        copies = [token.logits for token in tokens]
    mx.async_eval(copies)
    return copies


def normalised(logits: mx.array) -> mx.array:
    logits = logits.astype(mx.float32)
    return logits - mx.logsumexp(logits, axis=-1, keepdims=True)
