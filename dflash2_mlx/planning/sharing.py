"""Shares the rows of one pass among the sequences, for the most tokens per second."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np


class Bid(NamedTuple):
    """One way for a sequence to use rows. Both arrays are by its number of drafts, from 0."""

    tokens: np.ndarray  # expected
    seconds: np.ndarray  # of its own, apart from what the pass costs for all rows together


class Award(NamedTuple):
    bid: int
    drafts: int


class Sharing(NamedTuple):
    rate: float  # tokens per second
    awards: list[Award]


def share(bids: Sequence[Sequence[Bid]], shared_seconds: np.ndarray, rate: float = 0.0) -> Sharing:
    """`shared_seconds` is by the total of drafts, and its length bounds that total."""
    best = Sharing(0.0, [])
    for _ in range(4):
        awards = _most_gain(bids, shared_seconds, rate)
        if awards == best.awards:
            break
        tokens, seconds = 0.0, shared_seconds[sum(award.drafts for award in awards)]
        for own, (bid, drafts) in zip(bids, awards, strict=True):
            tokens += own[bid].tokens[drafts]
            seconds += own[bid].seconds[drafts]
        rate = float(tokens / seconds)
        best = Sharing(rate, awards)
    return best


def _most_gain(
    bids: Sequence[Sequence[Bid]], shared_seconds: np.ndarray, rate: float
) -> list[Award]:
    """The awards with the most tokens beyond those that their time would give at `rate`."""
    totals = np.zeros(1)  # the best gain so far, by the total of drafts
    steps = []
    for own in bids:
        gains = np.full((len(own), max(len(bid.tokens) for bid in own)), -np.inf)
        for row, bid in zip(gains, own, strict=True):
            row[: len(bid.tokens)] = bid.tokens - rate * bid.seconds
        best = gains.max(axis=0)
        table = _sums_by_total(best, totals)[:, : len(shared_seconds)]
        steps.append((gains, table))
        totals = table.max(axis=0)
    total = int((totals - rate * shared_seconds[: len(totals)]).argmax())
    awards = []
    for gains, table in reversed(steps):
        drafts = int(table[:, total].argmax())
        awards.append(Award(int(gains[:, drafts].argmax()), drafts))
        total -= drafts
    return awards[::-1]


def _sums_by_total(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """`table[i, i + j]` is `first[i] + second[j]`, and the rest is minus infinity."""
    width = len(first) + len(second)
    table = np.full((len(first), width), -np.inf)
    table[:, : len(second)] = first[:, None] + second
    # Read with rows that are one shorter, each row starts one place further right.
    return table.ravel()[: -len(first)].reshape(len(first), width - 1)
