"""The tokens that target and drafter have read, with both their caches."""

from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from ..target.cache import TargetCache
from ..target.passes import Target, Verified
from .noise import Noise
from .pair import Pair
from .proposal import Proposal, Proposer


@dataclass(frozen=True)
class SavedPoint:
    """Shares the attention KV with its prefix, so it holds only while that prefix extends it."""

    length: int
    target: list[Any]
    proposer: Proposer | None


class Prefix:
    """`tokens` says which rows count; the caches follow when they are next needed.

    That delay lets the GPU start on the next draft while the host drops the refused rows,
    and lets `cut` take back rows of the last block that a caller never received.
    """

    def __init__(self, model: nn.Module, cache: TargetCache, pair: Pair | None) -> None:
        self.tokens: list[int] = []
        self.pair = pair
        self._target = Target(model, cache, pair.drafter.config.target_layer_ids if pair else ())
        self._proposer = Proposer(pair) if pair else None
        self._block: Verified | None = None  # the last pass, until the target has kept its rows
        self._features: mx.array | None = None  # that pass's, until the drafter has read them
        self._block_start = 0

    def read(self, tokens: list[int], upcoming: int = 0) -> None:
        """A chunk of the prompt; `upcoming` more tokens are read before the next draft."""
        self._catch_up()
        features = self._target.read(mx.array(tokens))
        self.tokens += tokens
        if self._proposer:
            self._proposer.read(features, upcoming)
        self.settle()

    def propose(self, anchor: int, drafts: int, temperature: float, noise: Noise) -> Proposal:
        # Rows on both sides of the point where the KV cache is quantized cannot share a pass.
        if (room := self._target.cache.unquantized_rows - len(self.tokens)) > 0:
            drafts = min(drafts, room - 1)
        if drafts == 0 or self._proposer is None or (features := self._take_features()) is None:
            return Proposal.certain([])
        proposal = self._proposer.propose(features, anchor, drafts, temperature, noise)
        mx.async_eval(proposal.tokens, proposal.q)  # runs while the host builds the verify pass
        return proposal

    def verify(self, anchor: int, drafts: mx.array) -> mx.array:
        """Logits `[1 + drafts, vocab]`. The anchor's row counts at once, the others by `keep`."""
        self._catch_up()
        self._block = self._target.verify(mx.concatenate([mx.array([anchor], mx.uint32), drafts]))
        self._features, self._block_start = self._block.features, len(self.tokens)
        self.tokens.append(anchor)
        return self._block.logits

    def keep(self, drafts: list[int]) -> None:
        self.tokens += drafts

    def cut(self, length: int) -> None:
        """Takes back drafts of the last block."""
        del self.tokens[length:]

    def settle(self) -> None:
        """Brings the caches up to `tokens`, and leaves no lazy graph on them."""
        self._catch_up()
        mx.eval(self._target.cache.arrays, self._proposer.context.arrays if self._proposer else [])

    def save(self) -> SavedPoint:
        self.settle()
        proposer = self._proposer.copy() if self._proposer else None
        return SavedPoint(len(self.tokens), self._target.cache.save(), proposer)

    def restore(self, point: SavedPoint) -> None:
        self._block = self._features = None
        del self.tokens[point.length :]
        self._target.cache.restore(point.target)
        self._proposer = point.proposer.copy() if point.proposer else None

    def _take_features(self) -> mx.array | None:
        features, self._features = self._features, None
        return None if features is None else features[: len(self.tokens) - self._block_start]

    def _catch_up(self) -> None:
        if self._proposer and (features := self._take_features()) is not None:
            self._proposer.read(features)
        block, self._block = self._block, None
        if block:
            block.keep(len(self.tokens) - self._block_start)
