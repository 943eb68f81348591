"""The planner's state for one reply, which bids for that reply's rows.

It bids twice in a cycle. The first bids are estimates, and decide whether the drafter runs. The
second are made from the real drafts, and decide which of them are verified.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from ..proposers.copy import Copies
from ..proposers.lattice import HostLattice
from ..proposers.protocol import Depths
from .calibration import Calibration
from .costs import Costs
from .forecast import Forecast, Node
from .ranking import NO_DRAFTS, Ranking, rank
from .sharing import Bid

_MOST_DRAFTS = 63  # for one sequence on "auto"
_ASSUMED_CHANCE = 0.75  # that a draft is right, until the drafter has shown what it can do
_RETRY_SHARE = 0.005  # of the tokens may be lost on trying again a drafter that has not paid
# The usual chances come from roughly this many of a reply's latest cycles, and of everyone's latest
# lattices. So a reply for which the drafter rests is soon judged like the others again.
_OWN_MEMORY, _SHARED_MEMORY = 12, 50
# Everyone's chances count as this many of a reply's own lattices, and the assumed ones as this many
# of everyone's.
_SHARED_WEIGHT, _ASSUMED_WEIGHT = 2, 2
# Factors on the chances of a drafter of whole blocks, which does best at the size that it was
# trained for: on all those of a shorter block, and on each unseen step past the end of a whole one.
_SHORT_BLOCK, _DEEP_FADE = 0.8, 0.8


class Claim(NamedTuple):
    """What the planner is told of one sequence at the start of a cycle."""

    bidder: "Bidder"
    context: int  # tokens in its KV cache
    deepest: int  # how far past the anchor a draft may reach
    copies: Copies | None  # None if the bidder needs none


class Bidder:
    """Bids for a walk of fixed depth, whose drafts stay on the device. Depth 0 is a plain step.

    In both kinds of bid, drafts that are less likely than `least_chance` need not be considered.
    """

    needs_copies = False

    def __init__(self, costs: Costs, depths: Depths, depth: int) -> None:
        self.costs = costs  # of the pass that it bids for, which depend on the others in it
        self._depths, self._depth = depths, depth
        self.drafted_in_a_row = 0  # how many of the latest cycles chose to run the drafter for it

    @property
    def is_always_plain(self) -> bool:
        return not (self._depth or self.needs_copies)

    def depth(self, deepest: int) -> int:
        """How deep the drafter drafts for it, if it runs."""
        return min(self._depth, deepest)

    def bids_before_draft(self, claim: Claim, least_chance: float) -> list[Bid]:
        """Its estimates. They ignore `claim.deepest`, which is 0 all through a run of pipelined
        steps, or the planner would never see a reason to end that run."""
        return [self._assumed_bid(self._depth, claim.context)]

    def grant(self, bid: Bid | None) -> None:
        """Tells it for which of its bids the drafter is to run, if for any."""
        self.drafted_in_a_row = self.drafted_in_a_row + 1 if bid else 0

    def bids_after_draft(
        self, claim: Claim, lattice: HostLattice | None, least_chance: float
    ) -> list[Bid]:
        """Its bids for the drafts that it really has."""
        return [self._assumed_bid(self.depth(claim.deepest), claim.context)]

    def learn(self, emitted: list[int]) -> None:
        """Takes in the cycle's tokens."""

    def _bid(
        self,
        chances: Iterable[float],
        chain_length: int,
        context: int,
        ranking: Ranking = NO_DRAFTS,
    ) -> Bid:
        """A bid for any number of the drafts that have these chances, from none to all."""
        tokens = np.fromiter(accumulate(chances, initial=1.0), float)
        seconds = self.costs.sequence_seconds(len(tokens) - 1, chain_length, context)
        return Bid(tokens, seconds, ranking=ranking)

    def _assumed_bid(self, drafts: int, context: int) -> Bid:
        """A bid for exactly that many drafts, which the host has not seen."""
        bid = self._bid(_assumed_chances(drafts), drafts, context).exactly(drafts)
        return bid._replace(passes=self._depths.passes(min(drafts, self._depth)))


class _RankingBidder(Bidder):
    """Bids for drafts that are ranked on the host, from the lattice and from copies.

    `branchings` holds False if the reply may take chains, and True if it may take trees.
    """

    needs_copies = True

    def __init__(
        self, costs: Costs, depths: Depths, branchings: tuple[bool, ...], calibration: Calibration
    ) -> None:
        super().__init__(costs, depths, depths.usual)
        self._branchings, self._calibration = branchings, calibration
        # The forecast that is being checked against the text, and how far the text has followed it.
        self._checked: tuple[Forecast, Node] | None = None

    def depth(self, deepest: int) -> int:
        """A drafter of whole blocks does best at the size that it was trained for, even if fewer
        drafts can be used. So `deepest` only saves passes, and rows beyond that size."""
        needed = self._depth_of(self._depths.passes(deepest))
        return self._depth if deepest > needed else min(self._depth, needed)

    def learn(self, emitted: list[int]) -> None:
        """Tells the calibration how the forecast fared, over as many cycles as it stays right."""
        for token in emitted:
            if self._checked:
                forecast, node = self._checked
                following = forecast.learn(node, token)
                if following and len(following.path) < _MOST_DRAFTS:
                    self._checked = (forecast, following)
                else:
                    self._checked = None

    def _depth_of(self, passes: int) -> int:
        """How deep that many passes of the drafter go."""
        return min(passes * self._depths.per_pass, self._depths.usual)

    def _forecast(self, claim: Claim, lattice: HostLattice | None = None) -> Forecast:
        forecast = Forecast(self._calibration, claim.copies, lattice)
        if lattice or not self._checked:
            self._checked = (forecast, Node())
        return forecast

    def _ranked_bid(self, ranking: Ranking, context: int) -> Bid:
        return self._bid(ranking.chances, ranking.chain_length, context, ranking)


class FixedBidder(_RankingBidder):
    """Bids for the same number of drafts in every cycle, as far as there are that many."""

    def __init__(
        self, costs: Costs, depths: Depths, branchings: tuple[bool, ...], drafts: int
    ) -> None:
        # The calibration is its own, so that a prompt always drafts the same way.
        super().__init__(costs, depths, branchings, Calibration())
        self._drafts, self._depth = drafts, self._depth_of(depths.passes(drafts))

    def bids_before_draft(self, claim: Claim, least_chance: float) -> list[Bid]:
        if self._depth:
            return [self._assumed_bid(self._drafts, claim.context)]
        return self.bids_after_draft(claim._replace(deepest=self._drafts), None, least_chance)

    def bids_after_draft(
        self, claim: Claim, lattice: HostLattice | None, least_chance: float
    ) -> list[Bid]:
        forecast = self._forecast(claim, lattice)
        rankings = [rank(forecast, self._drafts, claim.deepest, each) for each in self._branchings]
        bids = [self._ranked_bid(r, claim.context).exactly(len(r.tokens)) for r in rankings]
        return [max(bids, key=self._rate_alone)]

    def _rate_alone(self, bid: Bid) -> float:
        """Tokens per second, if this were the only sequence."""
        costs, passes = self.costs, max(self._depths.passes(self._depth), 1)
        shared = passes * costs.drafter_seconds + costs.rows_seconds(1 + bid.fewest)
        return bid.tokens[0] / (bid.seconds[0] + shared)


@dataclass
class _UsualChances:
    """The mean chance of the best draft, of the second best and so on, in the latest lattices."""

    total: np.ndarray | float = 0.0  # [depth choices, _MOST_DRAFTS]
    count: float = 0.0

    def add(self, seen: np.ndarray) -> None:
        self.total, self.count = self.total + seen, self.count + 1

    def fade(self, share: float) -> None:
        self.total, self.count = self.total * share, self.count * share

    def mean(self, prior: np.ndarray, weight: float) -> np.ndarray:
        return (self.total + weight * prior) / (self.count + weight)


class TrackRecord:
    """How well the drafter and copies have done in all replies on "auto" that sample alike."""

    def __init__(self, depths: Depths) -> None:
        self.calibration = Calibration(depths.usual)
        self.undrafted = 0  # tokens since the drafter last ran for any of them
        # For chains (False) and trees (True).
        self.usual_chances = {each: _UsualChances() for each in (False, True)}


class AutoBidder(_RankingBidder):
    """Bids for every kind and size of block, and for each depth, and lets the planner choose."""

    def __init__(
        self, costs: Costs, depths: Depths, branchings: tuple[bool, ...], record: TrackRecord
    ) -> None:
        super().__init__(costs, depths, branchings, record.calibration)
        self._record = record
        self._undrafted = record.undrafted  # from here on it follows this reply
        short = [[depth < (depths.trained or 0)] for depth in depths.choices]
        self._discounts = np.where(short, _SHORT_BLOCK, 1.0)
        self._assumed = _padded([_assumed_chances(min(d, depths.usual)) for d in depths.choices])
        self._usual_chances = {each: _UsualChances() for each in branchings if self._depth}

    def bids_before_draft(self, claim: Claim, least_chance: float) -> list[Bid]:
        """One bid for a copy without the drafter, then one for each depth of chain and of tree."""
        copied = rank(self._forecast(claim), _MOST_DRAFTS, _MOST_DRAFTS, False, least_chance)
        bids = [self._ranked_bid(copied, claim.context)]
        # The text may have become easier. This bonus grows until the drafter is tried again.
        bonus = _RETRY_SHARE * self._undrafted
        pass_seconds = self.costs.drafter_sequence_seconds(claim.context)
        for branches, own in self._usual_chances.items():
            chain_length = 1 if branches else _MOST_DRAFTS
            shared = self._record.usual_chances[branches].mean(self._assumed, _ASSUMED_WEIGHT)
            usual = own.mean(shared, _SHARED_WEIGHT) * self._discounts * self._calibration.trust
            by_depth = np.maximum(usual, _padded([copied.chances]))  # the drafts include the copy
            for depth, chances in zip(self._depths.choices, by_depth, strict=True):
                likely, passes = chances[chances > least_chance], self._depths.passes(depth)
                bid = self._bid(likely.tolist(), chain_length, claim.context)
                seconds = bid.seconds + passes * self._depths.size(depth) * pass_seconds
                bids.append(Bid(bid.tokens + bonus, seconds, passes=passes, depth=depth))
        return bids

    def grant(self, bid: Bid | None) -> None:
        super().grant(bid)
        if bid:
            self._depth = bid.depth

    def bids_after_draft(
        self, claim: Claim, lattice: HostLattice | None, least_chance: float
    ) -> list[Bid]:
        forecast, bids = self._forecast(claim, lattice), []
        for branches in self._branchings if lattice else [False]:
            ranking = rank(forecast, _MOST_DRAFTS, claim.deepest, branches, least_chance)
            bids.append(self._ranked_bid(ranking, claim.context))
            if lattice:
                self._update_usual_chances(ranking, branches, len(lattice.candidates))
                self._undrafted = self._record.undrafted = 0
        return bids

    def learn(self, emitted: list[int]) -> None:
        super().learn(emitted)
        self._undrafted += len(emitted)
        self._record.undrafted += len(emitted)
        for own in self._usual_chances.values():
            own.fade(1 - 1 / _OWN_MEMORY)

    def _update_usual_chances(self, ranking: Ranking, branches: bool, drafted: int) -> None:
        choices, usual = self._depths.choices, self._depths.usual
        if drafted < usual:  # only a whole block can speak for going past its end
            by_depth = ranking.chances_by_depth(drafted, [min(each, usual) for each in choices])
        else:
            fade = _DEEP_FADE * self._calibration.deep_trust
            by_depth = ranking.chances_by_depth(drafted, choices, fade)
        seen = _padded(by_depth)
        # The trust is taken out here and put back in each bid, so that a change acts at once.
        seen /= self._calibration.trust
        self._usual_chances[branches].add(seen)
        shared = self._record.usual_chances[branches]
        shared.fade(1 - 1 / _SHARED_MEMORY)
        shared.add(seen)


def _assumed_chances(drafts: int) -> list[float]:
    return (_ASSUMED_CHANCE ** np.arange(1, drafts + 1)).tolist()


def _padded(rows: Sequence[Sequence[float]]) -> np.ndarray:
    """`[rows, _MOST_DRAFTS]`, filled up with zeros."""
    table = np.zeros((len(rows), _MOST_DRAFTS))
    for padded, row in zip(table, rows, strict=True):
        padded[: len(row)] = row[:_MOST_DRAFTS]
    return table
