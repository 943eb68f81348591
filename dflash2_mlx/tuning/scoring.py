"""The training pass: the drafter's own layers, on many blocks of one example at once."""

from collections.abc import Sequence
from typing import NamedTuple

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from ..drafter.backbone import Attention, RowWise
from ..drafter.heads import scaled
from ..drafter.model import Drafter
from ..kernels.choice import TWINS
from ..kernels.forest import built_once
from ..proposers.dflash import DFlashProposer
from .examples import Example


class Scores(NamedTuple):
    """Each is `[blocks, drafts]`, for a draft that follows the right ones."""

    loss: mx.array
    is_right: mx.array  # whether a greedy walk would take the target's pick
    counts: mx.array  # whether the example knows that pick


class AnchoredBlocks:
    """Blocks that start at several places of one context. Each sees what lies before its anchor,
    and itself."""

    def __init__(self, positions: np.ndarray, rows: int, context_end: int) -> None:
        self._context_end = context_end
        self._depths = np.tile(np.arange(rows), len(positions))
        self._anchors = np.repeat(positions, rows)
        self.lengths: Sequence[int] = [rows] * len(positions)
        self.depths = mx.array(self._depths, mx.int32)
        self.key_positions = self.query_positions = mx.array(self._anchors + self._depths, mx.int32)

    def with_new_context(self, x: mx.array, as_context: RowWise) -> mx.array:
        return x

    def attend(
        self,
        layer: Attention,
        queries: mx.array,
        keys: mx.array,
        values: mx.array,
        context: list[mx.array],
    ) -> mx.array:
        mask = self._mask(context[0].shape[2], layer.window, layer.causal)
        keys, values = (
            mx.concatenate([*each], 2) for each in zip(context, (keys, values), strict=True)
        )
        return mx.fast.scaled_dot_product_attention(
            queries, keys, values, scale=layer.scale, mask=mask, sinks=layer.sinks
        )

    @built_once
    def _mask(self, context: int, window: int | None, causal: bool) -> mx.array:
        key, anchor = np.arange(self._context_end - context, self._context_end), self._anchors
        depth, block = self._depths, np.cumsum(self._depths == 0)
        sees_context = key < anchor[:, None]
        if window is not None:
            sees_context &= (anchor + depth)[:, None] - key < window
        sees_block = block[:, None] == block
        if causal:
            sees_block &= depth <= depth[:, None]
        return mx.array(np.hstack([sees_context, sees_block]))


def hidden_rows(
    drafter: Drafter, proposer: DFlashProposer, example: Example, anchors: np.ndarray
) -> mx.array:
    """`[blocks * drafts, hidden]`, for blocks at these of the example's tokens.

    `drafter` is the proposer's, or one with other weights beside the same context.
    """
    drafts = drafter.config.drafts
    embedded, (rows, *_) = proposer.embedded(
        example.tokens[anchors].tolist(), [drafts] * len(anchors)
    )
    blocks = AnchoredBlocks(example.end - len(example.tokens) + anchors, rows, example.end)
    return drafter.through_layers(embedded, blocks, example.context, TWINS)


def score(
    drafter: Drafter, proposer: DFlashProposer, example: Example, anchors: np.ndarray
) -> Scores:
    config, count = drafter.config, len(example.tokens)
    places = anchors[:, None] + np.arange(config.drafts)  # of the token before each draft
    previous, picks = (x[np.minimum(places, count - 1)] for x in (example.tokens, example.picks))
    # Where the text has left the target's own way, its picks are not those of this block.
    follows = np.hstack([np.ones((len(anchors), 1), bool), picks[:, :-1] == previous[:, 1:]])
    counts = np.logical_and.accumulate(follows & (places < count), axis=1)

    hidden = hidden_rows(drafter, proposer, example, anchors)
    bare = drafter.bare_logits(hidden, proposer.target.logits)
    logits, labels = scaled(bare.astype(mx.float32), config), mx.array(picks.ravel())
    if config.markov_rank:
        logits = drafter.markov_head(logits, mx.array(previous.ravel()))
    if config.draft_vocab_size:
        vocabulary = drafter.target_ids(mx.arange(config.draft_vocab_size))
        loss, is_right = _among(logits, vocabulary[None], labels)
    elif config.selector_rank:
        _, candidates = proposer.kernels.top_k(mx.stop_gradient(bare), config.selector_top_k)
        best = mx.take_along_axis(bare, candidates := mx.stop_gradient(candidates), axis=1)
        # Each row is scored as a block of its own, whose anchor is the right predecessor.
        before = previous.ravel().tolist()
        steps = drafter.candidate_selector(
            hidden, best.astype(mx.float32), candidates, before, [1] * len(before), TWINS
        )
        loss, is_right = _among(steps[:, 0], candidates, labels)
        loss += nn.losses.cross_entropy(logits, labels)
    else:
        loss, is_right = nn.losses.cross_entropy(logits, labels), logits.argmax(-1) == labels
    return Scores(loss.reshape(places.shape), is_right.reshape(places.shape), mx.array(counts))


def _among(scores: mx.array, tokens: mx.array, labels: mx.array) -> tuple[mx.array, mx.array]:
    """The loss of a choice among `tokens`, and whether it is right. Where the label is none of
    them, there is nothing to learn."""
    is_label = tokens == labels[:, None]
    place, is_there = is_label.argmax(-1), is_label.any(-1)
    return nn.losses.cross_entropy(scores, place) * is_there, is_there & (
        scores.argmax(-1) == place
    )
