"""Shares the rows of one pass among the sequences, for the most tokens per second."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .costs import SIZES, Costs
from .ranking import NO_DRAFTS, Ranking

# A pass has at most this many times the rows of the widest one that was timed. That limits what a
# wrong guess at the costs can lose.
_MOST_WIDENING = 4
_TOLERANCE = 0.03  # the search ends when a round changes the rate by less than this share


class Bid(NamedTuple):
    """What one kind of block would give a sequence and what it would cost, for each number of
    drafts in a range. Entry i of each array is for `fewest + i` drafts."""

    tokens: np.ndarray  # that the sequence expects to emit
    seconds: np.ndarray  # that it adds to the cycle, beside `Costs.rows_seconds`
    fewest: int = 0  # the same in all the bids of one sequence
    passes: int = 0  # of the drafter, which these drafts need
    depth: int = 0  # to which it drafts in those, where the planner chooses that
    ranking: Ranking = NO_DRAFTS  # the drafts themselves, once the host has them

    @property
    def allows_plain_step(self) -> bool:
        return self.fewest == 0 and self.passes == 0

    def exactly(self, extra: int) -> "Bid":
        """The same bid, for `extra` drafts more than its fewest and for no other number."""
        entry, drafts = slice(extra, extra + 1), self.fewest + extra
        return Bid(self.tokens[entry], self.seconds[entry], drafts, *self[3:])


def share_rows(
    bids: Sequence[Sequence[Bid]], costs: Costs, other_seconds: float, rate: float
) -> tuple[list[Bid], float]:
    """Picks one of each sequence's bids, narrowed to one number of drafts. Also gives the tokens
    per second of that choice, in a cycle that takes `other_seconds` beside the target's pass.

    `rate` is a first guess at that result. Each round finds the choice that gains most over the
    rate so far, and takes that choice's rate for the next round (Dinkelbach's method).
    """
    shared_seconds = _seconds_by_extra_drafts(bids, costs) + other_seconds
    while True:
        chosen = _best_at_rate(bids, shared_seconds, rate)
        tokens, seconds = 0.0, shared_seconds[sum(extra for _, extra in chosen)]
        for bid, extra in chosen:
            tokens += bid.tokens[extra]
            seconds += bid.seconds[extra]
        guess, rate = rate, float(tokens / seconds)
        if not abs(rate - guess) > _TOLERANCE * rate:  # written so that a NaN ends it too
            return [bid.exactly(extra) for bid, extra in chosen], rate


def _seconds_by_extra_drafts(bids: Sequence[Sequence[Bid]], costs: Costs) -> np.ndarray:
    """What the pass's rows take, by how many drafts it has beyond the fewest that the bids allow.

    It is infinite for a number that is not to be chosen.
    """
    fewest = sum(1 + own[0].fewest for own in bids)
    wanted = fewest + sum(max(len(bid.tokens) for bid in own) - 1 for own in bids)
    allowed = min(_MOST_WIDENING * max(costs.widest, fewest), max(SIZES[-1], fewest))
    most = min(wanted, allowed)
    # Rows between two sizes may cost as much as the larger, so a pass is filled if it can be.
    totals = np.array([fewest, *(size for size in SIZES if fewest < size < most), most])
    seconds = np.full(most - fewest + 1, np.inf)
    seconds[totals - fewest] = costs.rows_seconds(totals)
    return seconds


def _best_at_rate(
    bids: Sequence[Sequence[Bid]], shared_seconds: np.ndarray, rate: float
) -> list[tuple[Bid, int]]:
    """For each sequence a bid and its extra drafts, such that `tokens - rate * seconds` is highest.

    It is a knapsack problem, solved one sequence at a time. Taking the likeliest drafts first would
    not do, because a sequence's own cost jumps at some sizes.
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

    total, chosen = int((best - rate * shared_seconds).argmax()), []
    for own, gains, sums in reversed(tables):
        extra = int(sums[:, total].argmax())
        chosen.append((own[gains[:, extra].argmax()], extra))
        total -= extra
    return chosen[::-1]


def _sums_by_total(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """A table with `first[i] + second[j]` at `[i, i + j]`, and minus infinity elsewhere."""
    width = len(first) + len(second)
    table = np.full((len(first), width), -np.inf)
    table[:, : len(second)] = first[:, None] + second
    # When it is read as rows that are one shorter, each starts one place further right.
    return table.ravel()[: -len(first)].reshape(len(first), width - 1)
