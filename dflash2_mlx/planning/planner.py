"""Decides, for each cycle of a batch, whom the drafter runs for and which rows are verified."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from ..proposers.copy import Copies
from ..proposers.lattice import HostLattice
from .calibration import Calibration
from .costs import Costs, Shape
from .forecast import Forecast
from .member import MOST_ROWS, Member, Outlook, Source
from .sharing import Bid, share
from .tree import Drafts, Ranking, grow

__all__ = ["Claim", "Member", "Outcome", "Plan", "Planner"]

Sampling = Literal["greedy", "shared noise", "hidden"]

_MOST_TOTAL_ROWS = 256
_LEAST_CHANCE = 0.02
_TRIAL_SHARE = 0.01
_PLAIN_LASTS = 100


class Claim(NamedTuple):
    """One live sequence, as it enters a cycle."""

    member: Member
    context: int  # tokens in its KV cache
    deepest: int  # how far past the anchor a draft may reach
    copies: Copies | None


class Outcome(NamedTuple):
    """What a cycle verified and emitted for one sequence."""

    rows: int
    branches: bool
    emitted: list[int]  # empty if the sequence failed


class Planner:
    """One for a loaded model. What it learns serves all later replies."""

    def __init__(self, trained_depth: int, takes_trees: bool) -> None:
        self.trained_depth, self._takes_trees = trained_depth, takes_trees
        self.costs = Costs()
        self.plain_age: int | None = None
        self._calibrations: dict[Sampling, Calibration] = defaultdict(Calibration)
        self._usual: dict[Sampling, dict[bool, Outlook]] = defaultdict(
            lambda: defaultdict(Outlook.hopeful)
        )

    def join(
        self, block_size: int | Literal["auto"], proposal: Source, sampling: Sampling
    ) -> Member:
        if not self.trained_depth:
            proposal = "copy"
        kinds: tuple[bool, ...] = (False,)
        if self._takes_trees and proposal == "tree":
            kinds = (True,)
        elif self._takes_trees and proposal == "auto":
            kinds = (False, True)
        calibration = self._calibrations[sampling] if block_size == "auto" else Calibration()
        return Member(block_size, proposal, kinds, calibration, self._usual[sampling])

    def plan(self, claims: Sequence[Claim]) -> "Plan":
        return Plan(self, claims)


class Plan:
    """One cycle: read `depths`, run the drafter, `choose`, verify, and `learn`."""

    def __init__(self, planner: Planner, claims: Sequence[Claim]) -> None:
        self._planner, self._claims, self._costs = planner, claims, planner.costs
        self.depths = [self._fixed_depth(claim) for claim in claims]
        self._forecasts = [Forecast(c.member.calibration, c.copies) for c in claims]
        self._rate = 0.0
        self._quiet = False
        self.rests = all(self._is_plain(i) for i in range(len(claims)))
        if any(claim.member.is_auto for claim in claims):
            if planner.plain_age is None and self.rests:
                self.rests, self._quiet = False, True
            else:
                self._decide()

    def _is_plain(self, index: int) -> bool:
        member, _, _, copies = self._claims[index]
        if member.is_auto or not member.most_drafts:
            return True
        return not member.uses_drafter and not (copies and copies.find(()))

    def _fixed_depth(self, claim: Claim) -> int:
        member = claim.member
        if member.is_auto or not member.uses_drafter or not claim.deepest:
            return 0
        if member.is_fixed_walk:
            return min(member.most_drafts, claim.deepest)
        return self._planner.trained_depth

    def _bid(self, chances: Sequence[float] | np.ndarray, unbranched: int, context: int) -> Bid:
        tokens = np.concatenate([[1.0], chances]).cumsum()
        drafts = np.arange(len(tokens))
        return Bid(tokens, self._costs.own(drafts + 1, drafts > unbranched, context))

    def _shared(self, fixed_drafts: int) -> np.ndarray:
        least = len(self._claims) + fixed_drafts
        return self._costs.shared(np.arange(least, max(least, _MOST_TOTAL_ROWS) + 1))

    def _decide(self) -> None:
        without, with_drafter, fixed_drafts = [], [], 0
        for index, (member, context, deepest, _) in enumerate(self._claims):
            if not member.is_auto:
                drafts = 0 if self._is_plain(index) else min(member.most_drafts, MOST_ROWS - 1)
                fixed_drafts += drafts
                seconds = self._costs.own(np.array([drafts + 1]), np.array([False]), context)
                without.append([Bid(np.array([1.0 + min(drafts, 2)]), seconds)])
                with_drafter.append(without[-1])
                continue
            copied = grow(self._forecasts[index], MOST_ROWS - 1, MOST_ROWS, False, _LEAST_CHANCE)
            bids = [self._bid(copied.chances, MOST_ROWS, context)]
            without.append(bids[:])
            if member.uses_drafter:
                for kind, outlook in member.outlooks.items():
                    chances = outlook.chances.copy()
                    n = len(copied.chances)
                    chances[:n] = np.maximum(chances[:n], copied.chances)
                    chances = chances[chances >= _LEAST_CHANCE]
                    bid = self._bid(chances, 1 if kind else MOST_ROWS, context)
                    bids.append(
                        Bid(
                            bid.tokens + _TRIAL_SHARE * member.undrafted,
                            bid.seconds + self._costs.draft_own(context),
                        )
                    )
            with_drafter.append(bids)
        shared = self._shared(fixed_drafts)
        best = share(without, shared)
        if any(len(bids) > 1 for bids in with_drafter):
            start = 0.0 if any(self.depths) else self._costs.draft_shared()
            other = share(with_drafter, shared + start, best.rate)
            if other.rate > best.rate:
                best = other
        self._rate = best.rate
        for index, award in enumerate(best.awards):
            if award.bid and self._claims[index].deepest:
                self.depths[index] = self._planner.trained_depth
        age = self._planner.plain_age
        self.rests &= not any(bid or drafts for bid, drafts in best.awards)
        self._quiet = self.rests
        self.rests &= age is not None and age < _PLAIN_LASTS

    def choose(self, lattices: Sequence[HostLattice | None]) -> list[Drafts]:
        chosen = [Drafts([]) for _ in self._claims]
        if self._quiet or self.rests:
            return chosen
        bids, rankings, fixed_drafts = [], [], 0
        for index, (claim, lattice) in enumerate(zip(self._claims, lattices, strict=True)):
            member, context, deepest, copies = claim
            if lattice:
                self._forecasts[index] = Forecast(member.calibration, copies, lattice)
            forecast, kinds = self._forecasts[index], member.kinds if lattice else (False,)
            least = _LEAST_CHANCE if member.is_auto else 0.0
            own: list[Ranking] = [
                grow(forecast, member.most_drafts, deepest, kind, least) for kind in kinds
            ]
            own_bids = [self._bid(each.chances, each.unbranched, context) for each in own]
            if not member.is_auto:
                rates = [
                    b.tokens[-1] / (b.seconds[-1] + self._costs.shared(np.array(len(b.tokens))))
                    for b in own_bids
                ]
                at = int(np.argmax(rates))
                chosen[index] = own[at].best(len(own[at].tokens))
                fixed_drafts += len(own[at].tokens) + self.depths[index] * member.is_fixed_walk
                own_bids = [Bid(own_bids[at].tokens[-1:], own_bids[at].seconds[-1:])]
            elif lattice and deepest >= self._planner.trained_depth:
                for kind, each in zip(kinds, own, strict=True):
                    member.saw(kind, each.chances)
            elif lattice:
                member.undrafted = 0
            bids.append(own_bids)
            rankings.append(own)
        if any(claim.member.is_auto for claim in self._claims):
            spent = 0.0
            if any(self.depths):
                spent = self._costs.draft_shared() + sum(map(self._costs.draft_own, self._drafted))
            best = share(bids, self._shared(fixed_drafts) + spent, self._rate)
            for index, (bid, drafts) in enumerate(best.awards):
                if self._claims[index].member.is_auto:
                    chosen[index] = rankings[index][bid].best(drafts)
        return chosen

    @property
    def _drafted(self) -> list[int]:
        return [c.context for c, depth in zip(self._claims, self.depths, strict=True) if depth]

    def learn(
        self, outcomes: Sequence[Outcome], draft_seconds: float | None, pass_seconds: float | None
    ) -> None:
        planner, shapes = self._planner, []
        if not any(claim.member.needs_copies for claim in self._claims):
            return
        for claim, forecast, depth, outcome in zip(
            self._claims, self._forecasts, self.depths, outcomes, strict=True
        ):
            shapes.append(Shape(outcome.rows, outcome.branches, claim.context))
            if claim.member.needs_copies:
                claim.member.follow(forecast, depth > 0, outcome.emitted)
        if planner.plain_age is not None:
            planner.plain_age += 1
        if draft_seconds is not None:
            self._costs.learn_draft(self._drafted, draft_seconds)
        if pass_seconds is not None:
            self._costs.learn_pass(shapes, pass_seconds)
            if not any(self.depths) and all(shape.rows == 1 for shape in shapes):
                planner.plain_age = 0
