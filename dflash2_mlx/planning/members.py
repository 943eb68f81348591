"""What the planner keeps of one reply, and how that reply bids for rows.

A member bids twice in a cycle: before the drafter runs with what it expects, and afterwards with
the drafts that it has.
"""

from collections.abc import Iterable
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from ..proposers.copy import Copies
from ..proposers.lattice import HostLattice
from .calibration import Calibration
from .costs import Costs
from .forecast import Forecast, Node
from .reach import Reach, chances_by_depth
from .sharing import Bid
from .tree import Ranking, grow

_MOST_DRAFTS = 63  # for one sequence on "auto"
_DRAFT_TRIAL_SHARE = 0.007  # of the tokens may be lost on trying a drafter that does not pay
_HOPE = 0.75  # until lattices have been seen, each draft is taken to be right this often
_OWN_MEMORY, _SHARED_MEMORY = 12, 50  # in lattices


class Claim(NamedTuple):
    """One live sequence, as it enters a cycle."""

    member: "Member"
    context: int  # tokens in its KV cache
    deepest: int  # how far past the anchor a draft may reach
    copies: Copies | None  # None if the member needs none


class Member:
    """A reply with a walk of fixed depth, which the device takes by itself. Depth 0 is plain."""

    needs_copies = False

    def __init__(self, costs: Costs, reach: Reach) -> None:
        self._costs, self.reach, self._depth = costs, reach, reach.depth
        self.streak = 0  # how many cycles in a row have found that drafting for it pays

    @property
    def is_plain(self) -> bool:
        return not (self._depth or self.needs_copies)

    def depth(self, deepest: int) -> int:
        """How deep the drafter drafts for it, if it does."""
        return min(self._depth, deepest)

    def take(self, passes: int) -> None:
        """Notes how many passes of the drafter it has been awarded."""
        self.streak = self.streak + 1 if passes else 0

    def expect(self, claim: Claim, least_chance: float) -> list[Bid]:
        """Its bids before the drafter runs, as if `claim.deepest` did not limit them."""
        return [self._hopeful_bid(self._depth, claim.context)]

    def offer(self, claim: Claim, lattice: HostLattice | None, least_chance: float) -> list[Bid]:
        """Its bids once the drafts are known."""
        return [self._hopeful_bid(self.depth(claim.deepest), claim.context)]

    def learn(self, emitted: list[int]) -> None:
        """Takes in the cycle's tokens."""

    def _bid(self, chances: Iterable[float], unbranched: int, context: int) -> Bid:
        tokens = np.fromiter(accumulate(chances, initial=1.0), float)
        return Bid(tokens, self._costs.own(len(tokens) - 1, unbranched, context))

    def _hopeful_bid(self, drafts: int, context: int) -> Bid:
        """For exactly that many drafts from the drafter, unseen."""
        bid = _all_or_nothing(self._bid(_hoped_chances(drafts), drafts, context))
        return bid._replace(passes=self.reach.passes(min(drafts, self._depth)))


class _HostMember(Member):
    """A reply whose drafts are grown on the host, from its lattice and its copies.

    `branchings` holds False if it may take chains, and True if trees.
    """

    needs_copies = True

    def __init__(
        self, costs: Costs, reach: Reach, branchings: tuple[bool, ...], calibration: Calibration
    ) -> None:
        super().__init__(costs, reach)
        self._branchings, self._calibration = branchings, calibration
        self._watched: tuple[Forecast, Node] | None = None

    def depth(self, deepest: int) -> int:
        """A block's drafter does best at its trained depth, even if fewer drafts can be used."""
        if self.reach.is_stepwise:
            return super().depth(deepest)
        return self._depth if deepest else 0

    def learn(self, emitted: list[int]) -> None:
        """Checks the forecast against the text. Later cycles go on with that, while it holds."""
        for token in emitted:
            if self._watched:
                forecast, node = self._watched
                following = forecast.learn(node, token)
                if following and len(following.path) < _MOST_DRAFTS:
                    self._watched = (forecast, following)
                else:
                    self._watched = None

    def _forecast(self, claim: Claim, lattice: HostLattice | None = None) -> Forecast:
        forecast = Forecast(self._calibration, claim.copies, lattice)
        if lattice or not self._watched:
            self._watched = (forecast, Node())
        return forecast

    def _ranked_bid(self, ranking: Ranking, context: int) -> Bid:
        return self._bid(ranking.chances, ranking.unbranched, context)._replace(ranking=ranking)


class FixedMember(_HostMember):
    """A reply with the same number of drafts in every block, as far as there are that many."""

    def __init__(
        self, costs: Costs, reach: Reach, branchings: tuple[bool, ...], drafts: int
    ) -> None:
        if reach.is_stepwise:
            reach = reach._replace(depth=min(reach.depth, drafts))
        # The calibration is its own, so that a prompt always drafts the same way.
        super().__init__(costs, reach, branchings, Calibration())
        self._drafts = drafts

    def expect(self, claim: Claim, least_chance: float) -> list[Bid]:
        if self._depth:
            return [self._hopeful_bid(self._drafts, claim.context)]
        return self.offer(claim._replace(deepest=self._drafts), None, least_chance)

    def offer(self, claim: Claim, lattice: HostLattice | None, least_chance: float) -> list[Bid]:
        forecast = self._forecast(claim, lattice)
        rankings = [grow(forecast, self._drafts, claim.deepest, each) for each in self._branchings]
        bids = [_all_or_nothing(self._ranked_bid(each, claim.context)) for each in rankings]
        return [max(bids, key=self._rate_alone)]

    def _rate_alone(self, bid: Bid) -> float:
        passes = max(self.reach.passes(self._depth), 1)
        shared = passes * self._costs.shared_draft + self._costs.shared(1 + bid.fewest)
        return bid.tokens[0] / (bid.seconds[0] + shared)


class Experience:
    """What the replies on "auto" with one kind of sampling have shown of the drafter and copies."""

    def __init__(self) -> None:
        self.calibration = Calibration()
        self.undrafted = 0  # tokens since the drafter last ran for any of them
        # For chains and for trees, and in a row for each depth that may be chosen: the usual chance
        # of the best draft, the second best, and so on.
        self.outlooks: dict[bool, np.ndarray] = {}


class AutoMember(_HostMember):
    """A reply whose rows, and whether and how deep the drafter drafts, are left to the planner."""

    def __init__(
        self, costs: Costs, reach: Reach, branchings: tuple[bool, ...], experience: Experience
    ) -> None:
        super().__init__(costs, reach, branchings, experience.calibration)
        self._experience = experience
        self._outlooks = {
            each: experience.outlooks.setdefault(each, _first_outlook(reach))
            for each in branchings
            if reach.depth
        }
        self._undrafted = experience.undrafted  # tokens since the drafter last ran for it

    def take(self, passes: int) -> None:
        super().take(passes)
        if passes and self.reach.is_stepwise:
            self._depth = passes

    def expect(self, claim: Claim, least_chance: float) -> list[Bid]:
        """One bid for its copy alone, and then one for each outlook and depth."""
        copied = grow(self._forecast(claim), _MOST_DRAFTS, _MOST_DRAFTS, False, least_chance)
        bids = [self._ranked_bid(copied, claim.context)]
        # The longer the drafter rests, the more a look at what it would do now is worth.
        trial_tokens = _DRAFT_TRIAL_SHARE * self._undrafted
        draft_seconds = self._costs.own_draft(claim.context)
        for branching, outlook in self._outlooks.items():
            unbranched = 1 if branching else _MOST_DRAFTS
            trusted = outlook * self._calibration.trust
            for passes, chances in zip(
                map(self.reach.passes, self.reach.choices), trusted, strict=True
            ):
                bid = self._bid(chances[chances > least_chance].tolist(), unbranched, claim.context)
                seconds = bid.seconds + passes * draft_seconds
                bids.append(Bid(bid.tokens + trial_tokens, seconds, passes=passes))
        return bids

    def offer(self, claim: Claim, lattice: HostLattice | None, least_chance: float) -> list[Bid]:
        forecast, bids = self._forecast(claim, lattice), []
        for branching in self._branchings if lattice else [False]:
            ranking = grow(forecast, _MOST_DRAFTS, claim.deepest, branching, least_chance)
            bids.append(self._ranked_bid(ranking, claim.context))
            if lattice:
                self._remember(ranking, branching, len(lattice.candidates))
        return bids

    def learn(self, emitted: list[int]) -> None:
        super().learn(emitted)
        self._undrafted += len(emitted)
        self._experience.undrafted += len(emitted)

    def _remember(self, ranking: Ranking, branching: bool, drafted: int) -> None:
        self._undrafted = self._experience.undrafted = 0
        if self.reach.is_stepwise:
            seen = _padded(chances_by_depth(ranking, drafted, self.reach.choices))
        else:
            seen = _padded([np.array(ranking.chances)])
        # Kept without the trust, so that a loss of trust lowers an outlook at once.
        seen /= self._calibration.trust
        own, shared = self._outlooks, self._experience.outlooks
        own[branching] = own[branching] + (seen - own[branching]) / _OWN_MEMORY
        shared[branching] = shared[branching] + (seen - shared[branching]) / _SHARED_MEMORY


def _first_outlook(reach: Reach) -> np.ndarray:
    lengths = reach.choices if reach.is_stepwise else [_MOST_DRAFTS]
    return _padded(list(map(_hoped_chances, lengths)))


def _padded(rows: list[np.ndarray]) -> np.ndarray:
    table = np.zeros((len(rows), _MOST_DRAFTS))
    for padded, row in zip(table, rows, strict=True):
        padded[: len(row)] = row[:_MOST_DRAFTS]
    return table


def _hoped_chances(drafts: int) -> np.ndarray:
    return _HOPE ** np.arange(1, drafts + 1)


def _all_or_nothing(bid: Bid) -> Bid:
    """The same bid, for all of its drafts and no fewer."""
    return bid._replace(
        tokens=bid.tokens[-1:], seconds=bid.seconds[-1:], fewest=len(bid.tokens) - 1
    )
