"""The target's picks for all rows of a batch, in a graph that does not grow with the batch.

Each sequence's options become columns, with a value for each row. No row's result depends on
another row, so a reply is the same in any company.
"""

from collections import defaultdict
from collections.abc import Hashable
from itertools import accumulate
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from ..target.block import Block, joined_logits
from .acceptance import Match, Picks, Rejection
from .guide import masked
from .noise import shared_gumbel
from .processors import process_blocks
from .sampler import Sampler, Support, support_of


class Request(NamedTuple):
    rule: Match
    tokens: list[int]  # so far, ending with the anchor
    block: Block


def pick_together(requests: list[Request]) -> list[Picks]:
    """Builds the graph of each request's picks. Nothing is evaluated."""
    if not requests:
        return []
    rules, tokens, blocks = map(list, zip(*requests, strict=True))
    logits = masked(joined_logits(blocks), [(block.allowed, block.rows) for block in blocks])
    logits = process_blocks([rule.processors for rule in rules], tokens, blocks, logits)

    kinds: dict[Hashable, list[int]] = defaultdict(list)
    for index, request in enumerate(requests):
        kinds[_kind(request, logits.shape[1])].append(index)
    starts, picks = [0, *accumulate(block.rows for block in blocks)], {}
    for members in kinds.values():
        rows = [row for index in members for row in range(starts[index], starts[index + 1])]
        own = logits if len(kinds) == 1 else logits[mx.array(rows)]
        picked, first = _pick_alike([requests[index] for index in members], own), 0
        for index in members:
            picks[index] = Picks(picked, own, first)
            first += blocks[index].rows
    return [picks[index] for index in range(len(requests))]


def _kind(request: Request, vocab: int) -> Hashable:
    """Requests of one kind take the same operations."""
    sampler = request.rule.sampler
    if isinstance(sampler, Sampler) and sampler.temp:
        return sampler.kind(vocab), _is_rejecting(request)
    return "greedy"


def _is_rejecting(request: Request) -> bool:
    """Without q a draft was certain, and then the two rules accept alike."""
    return isinstance(request.rule, Rejection) and request.block.q is not None


def _pick_alike(requests: list[Request], logits: mx.array) -> mx.array:
    """A token for each row, `[rows]`."""
    if not requests[0].rule.temperature:
        return mx.argmax(logits, axis=-1)
    samplers, keys = [], []
    for rule, tokens, block in requests:
        assert isinstance(rule.sampler, Sampler)
        samplers += [rule.sampler] * block.rows
        keys.append(rule.noise.keys(len(tokens) + len(path) for path in block.paths))
    support = support_of(samplers, logits)
    noise = shared_gumbel(support.ids, np.concatenate(keys))
    if _is_rejecting(requests[0]):
        return _by_rejection(requests, support, noise)
    return support.best_with(noise)


def _by_rejection(requests: list[Request], support: Support, noise: mx.array) -> mx.array:
    """For each row of some chains: the draft after it with probability min(1, p / q), and else a
    draw from what q left of p."""
    blocks, p = [request.block for request in requests], mx.softmax(support.scores, axis=-1)
    # A chain's last row has no draft. It borrows any, and its q of zero leaves p whole.
    has_draft = np.array([row < len(b.drafts) for b in blocks for row in range(b.rows)])
    following = mx.array(np.cumsum(has_draft, dtype=np.int32) - 1)
    walks = zip(*((b.drafts[:, None], b.candidates, b.q) for b in blocks), strict=True)
    drafts, candidates, q = (mx.concatenate(list(each))[following] for each in walks)
    q *= mx.array(has_draft[:, None])

    places, is_possible = support.places_of(candidates)
    is_draft = candidates == drafts
    p_draft = (mx.take_along_axis(p, places, axis=1) * (is_draft & is_possible)).sum(axis=1)
    chances = np.concatenate([rule.noise.uniform(block.rows) for rule, _, block in requests])
    is_kept = mx.array(has_draft) & (mx.array(chances) * (q * is_draft).sum(axis=1) < p_draft)

    left = mx.maximum(p.at[mx.arange(len(p))[:, None], places].subtract(q * is_possible), 0)
    left = mx.where(left.sum(axis=1, keepdims=True) > 0, left, p)
    return mx.where(is_kept, drafts[:, 0], Support(support.ids, mx.log(left)).best_with(noise))
