"""Shares the rows of one pass among the sequences, for the most tokens per second."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .costs import SIZES, Costs
from .tree import Ranking

_WIDENING = 4  # a pass has at most this many times the rows of the widest one that was timed
_SETTLED = 0.03  # the search ends when a round changes the rate by less than this share


class Bid(NamedTuple):
    """One way for a sequence to use rows. Entry i of each array is for `fewest + i` drafts."""

    tokens: np.ndarray  # that it expects to emit
    seconds: np.ndarray  # that it adds to the cycle, apart from the shared cost of its rows
    fewest: int = 0  # the same in all the bids of one sequence
    passes: int = 0  # of the drafter
    ranking: Ranking | None = None  # the drafts themselves, once they are known


class Award(NamedTuple):
    bid: Bid
    extra: int = 0  # drafts beyond the bid's fewest

    @property
    def drafts(self) -> int:
        return self.bid.fewest + self.extra


class Sharing(NamedTuple):
    awards: list[Award]  # one for each sequence
    rate: float  # tokens per second


def share(bids: Sequence[Sequence[Bid]], costs: Costs, spent: float, rate: float) -> Sharing:
    """Picks one of each sequence's bids, and how many drafts it gets.

    The cycle takes `spent` seconds besides. `rate` is a guess at the result: each round finds
    what gains most over that rate, which gives a better one (Dinkelbach's method).
    """
    shared_seconds = _shared_seconds(bids, costs) + spent
    while True:
        awards = _most_gain(bids, shared_seconds, rate)
        tokens, seconds = 0.0, shared_seconds[sum(award.extra for award in awards)]
        for bid, extra in awards:
            tokens += bid.tokens[extra]
            seconds += bid.seconds[extra]
        guess, rate = rate, float(tokens / seconds)
        if not abs(rate - guess) > _SETTLED * rate:
            return Sharing(awards, rate)


def _shared_seconds(bids: Sequence[Sequence[Bid]], costs: Costs) -> np.ndarray:
    """By the total of extra drafts; infinite for a total that is not to be chosen."""
    fewest = sum(1 + own[0].fewest for own in bids)
    wanted = fewest + sum(max(len(bid.tokens) for bid in own) - 1 for own in bids)
    # Widening step by step bounds what a wrong guess at the costs can lose.
    allowed = min(_WIDENING * max(costs.widest, fewest), max(SIZES[-1], fewest))
    most = min(wanted, allowed)
    # Rows between two sizes may cost as much as the larger, so a pass is filled if it can be.
    totals = np.array([fewest, *(size for size in SIZES if fewest < size < most), most])
    seconds = np.full(most - fewest + 1, np.inf)
    seconds[totals - fewest] = costs.shared(totals)
    return seconds


def _most_gain(
    bids: Sequence[Sequence[Bid]], shared_seconds: np.ndarray, rate: float
) -> list[Award]:
    """The awards with the most tokens beyond those that their time would give at `rate`.

    It is a knapsack, filled one sequence at a time. Taking the likeliest drafts first would be
    the same, but for the cliffs in a sequence's own cost.
    """
    best = np.zeros(1)  # the gain of the sequences so far, by their total of extra drafts
    tables = []
    for own in bids:
        gains = np.full((len(own), max(len(bid.tokens) for bid in own)), -np.inf)
        for row, bid in enumerate(own):
            gains[row, : len(bid.tokens)] = bid.tokens - rate * bid.seconds
        sums = _sums_by_total(gains.max(axis=0), best)[:, : len(shared_seconds)]
        best = sums.max(axis=0)
        tables.append((own, gains, sums))

    total, awards = int((best - rate * shared_seconds).argmax()), []
    for own, gains, sums in reversed(tables):
        extra = int(sums[:, total].argmax())
        awards.append(Award(own[gains[:, extra].argmax()], extra))
        total -= extra
    return awards[::-1]


def _sums_by_total(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """A table with `first[i] + second[j]` at `[i, i + j]`, and minus infinity elsewhere."""
    width = len(first) + len(second)
    table = np.full((len(first), width), -np.inf)
    table[:, : len(second)] = first[:, None] + second
    # When it is read as rows that are one shorter, each starts one place further right.
    return table.ravel()[: -len(first)].reshape(len(first), width - 1)
