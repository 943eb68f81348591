"""Decides, for each cycle of a batch, whom the drafter runs for and which rows are verified."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any, Literal, NamedTuple

from ..proposers.lattice import HostLattice
from .costs import Costs, DraftWork, Shape
from .members import AutoMember, Claim, Experience, FixedMember, Member
from .reach import Reach
from .sharing import Award, Bid, Sharing, share
from .tree import Drafts

__all__ = ["Claim", "Member", "Outcome", "Plan", "Planner"]

Sampling = Literal["greedy", "shared noise", "hidden"]

_BRANCHINGS = {"walk": (False,), "copy": (False,), "tree": (True,), "auto": (False, True)}
# To save the host's time, drafts are not grown if they repay less than this share of a usual row.
_LEAST_REPAID = 0.3
# The share of tokens that may be lost on timing plain steps: after one timing, and in the long run.
_FIRST_TRIAL_SHARE, _LASTING_TRIAL_SHARE = 0.05, 0.002
_EARLY_TRIALS = 5  # after which the first share has fallen to the lasting one
# A drafter that was chosen this often in a row starts unasked. Once may have been only a trial.
_STEADY_DRAFTS = 2


class Outcome(NamedTuple):
    """What a cycle really verified and emitted for one sequence."""

    rows: int
    branches: bool
    emitted: list[int]  # empty if the sequence failed


@dataclass
class _PlainTimings:
    count: int = 0
    tokens_since: int = 0

    @property
    def worth_of_another(self) -> float:
        """In tokens. It grows faster while there are few, as the first may have been a stall."""
        return self.tokens_since * max(_FIRST_TRIAL_SHARE / self.count**2, _LASTING_TRIAL_SHARE)


class _Verdict(NamedTuple):
    drafted: list[bool]  # for each claim, whether the drafter runs for it
    rests: bool
    steps_plainly: bool


class _Backlog(list[Callable[[], None]]):
    """Timings that the costs have yet to learn from. They wait until the costs are next used."""

    def work_off(self) -> None:
        while self:
            self.pop(0)()


class Planner:
    """One for a loaded model. What it learns from one reply serves all later ones.

    `full_depth` and `is_stepwise` are the drafter's; with no drafter the depth is 0.
    """

    def __init__(self, full_depth: int, takes_trees: bool, is_stepwise: bool = False) -> None:
        self._reach, self._takes_trees = Reach(full_depth, is_stepwise), takes_trees
        self._experience: dict[Sampling, Experience] = defaultdict(Experience)
        self._costs, self._plain_timings = Costs(), _PlainTimings()
        self._backlog = _Backlog()

    def measured(self) -> dict[str, Any]:
        """What it knows of the machine, as JSON can hold it. That says nothing of any text."""
        self._backlog.work_off()
        return {"costs": self._costs.learned(), "plain_timings": asdict(self._plain_timings)}

    def resume(self, measured: dict[str, Any]) -> None:
        """Takes over what an earlier planner has `measured`. Call it before any reply joins."""
        costs, timings = Costs.resumed(measured["costs"]), measured["plain_timings"]
        self._costs, self._plain_timings = costs, _PlainTimings(**timings)
        if self._plain_timings.count:  # the early trials are not to be made again
            self._plain_timings.count = max(self._plain_timings.count, _EARLY_TRIALS)

    def join(
        self,
        block_size: int | Literal["auto"],
        proposal: Literal["walk", "tree", "auto", "copy"],
        sampling: Sampling,
    ) -> Member:
        """Once for each reply. The member holds all of its state, so there is nothing to undo."""
        reach = Reach() if proposal == "copy" else self._reach
        branchings = _BRANCHINGS[proposal] if self._takes_trees and reach.depth else (False,)
        if block_size == "auto":
            return AutoMember(self._costs, reach, branchings, self._experience[sampling])
        if block_size == 1 or proposal == "walk":
            return Member(
                self._costs, reach._replace(depth=block_size - 1) if reach.depth else reach
            )
        return FixedMember(self._costs, reach, branchings, block_size - 1)

    def plan(self, claims: Sequence[Claim]) -> "Plan":
        return Plan(claims, self._costs, self._plain_timings, self._backlog)


class Plan:
    """One cycle: start the drafter to `depths`, `review`, `choose`, verify, and then `learn`.

    Attributes:
        depths: For each claim, how deep the drafter drafts for it; 0 if it does not.
        rests: Whether plain steps are best for now, even if the claims could take drafts. Then
            the next step may start before the host has read this one's tokens.
    """

    def __init__(
        self, claims: Sequence[Claim], costs: Costs, timings: _PlainTimings, backlog: _Backlog
    ) -> None:
        self._claims, self._costs = claims, costs
        self._plain_timings, self._backlog = timings, backlog
        members = [claim.member for claim in claims if not claim.member.is_plain]
        self._is_idle = not members
        self._is_unreviewed = bool(members) and all(m.streak >= _STEADY_DRAFTS for m in members)
        if self._is_idle:
            verdict = _Verdict([False] * len(claims), rests=True, steps_plainly=True)
        elif self._is_unreviewed:
            verdict = _Verdict([True] * len(claims), rests=False, steps_plainly=False)
        else:
            verdict = self._weigh()
        drafted, self.rests, self._steps_plainly = verdict
        each = zip(claims, drafted, strict=True)
        self.depths = [claim.member.depth(claim.deepest) if own else 0 for claim, own in each]

    def review(self) -> None:
        """Does the weighing that was put off so that a drafter which keeps paying starts at once.

        Call it while the drafter runs. If that no longer pays, the next cycle will weigh first.
        """
        if self._is_unreviewed:
            self._is_unreviewed = False
            self._weigh()

    def choose(self, lattices: Sequence[HostLattice | None]) -> list[Drafts]:
        """For each claim, the drafts to verify. A fixed walk has neither a lattice nor drafts."""
        self.review()
        if self._steps_plainly:
            return [Drafts([]) for _ in self._claims]
        bids = [
            claim.member.offer(claim, lattice, self._least_chance)
            for claim, lattice in zip(self._claims, lattices, strict=True)
        ]
        spent = self._costs.draft(self._draft_work())
        return [_drafts(award) for award in share(bids, self._costs, spent, self._rate).awards]

    def learn(
        self, outcomes: Sequence[Outcome], draft_seconds: float | None, pass_seconds: float | None
    ) -> None:
        """`pass_seconds` is all of the cycle but the drafter's pass. None means unknown."""
        if self._is_idle:
            return
        shapes = []
        for claim, (rows, branches, emitted) in zip(self._claims, outcomes, strict=True):
            claim.member.learn(emitted)
            shapes.append(Shape(rows, branches, claim.context))
            self._plain_timings.tokens_since += len(emitted)
        if draft_seconds is not None:
            work = self._draft_work()
            self._backlog.append(partial(self._costs.learn_draft, work, draft_seconds))
        if pass_seconds is not None:
            self._backlog.append(partial(self._costs.learn_pass, shapes, pass_seconds))
            if not any(self.depths) and all(shape.rows == 1 for shape in shapes):
                self._plain_timings.count += 1
                self._plain_timings.tokens_since = 0

    def _weigh(self) -> _Verdict:
        """Finds what is expected to be fastest, and the rate by which `choose` then judges rows."""
        self._backlog.work_off()
        claims, costs = self._claims, self._costs
        plain_rate = len(claims) / costs.plain_step([claim.context for claim in claims])
        self._least_chance = _LEAST_REPAID * costs.usual_row * plain_rate
        bids = [claim.member.expect(claim, self._least_chance) for claim in claims]
        awards, self._rate = self._best_sharing(bids, plain_rate)
        rests = all(map(_is_plain, awards))
        verdict = _Verdict([award.bid.passes > 0 for award in awards], rests, rests)
        if self._should_time_plain(bids, plain_rate, rests):
            # It must not be pipelined, or it might come with no timing.
            verdict = _Verdict([False] * len(claims), rests=False, steps_plainly=True)
        for claim, award, is_drafted in zip(claims, awards, verdict.drafted, strict=True):
            claim.member.take(award.bid.passes if is_drafted else 0)
        return verdict

    def _should_time_plain(self, bids: list[list[Bid]], plain_rate: float, rests: bool) -> bool:
        """Whether to take a plain step only for its timing: at first, and then now and again.

        The closer plain steps are to being the best choice, the sooner that is.
        """
        if not any(isinstance(claim.member, AutoMember) for claim in self._claims):
            return False
        if not all(_is_plain(Award(own[0])) for own in bids):
            return False  # a member of fixed size insists on its drafts
        if not self._plain_timings.count:
            return True
        tokens = len(bids) + self._plain_timings.worth_of_another
        return not rests and plain_rate * tokens / len(bids) > self._rate

    def _best_sharing(self, bids: list[list[Bid]], rate: float) -> Sharing:
        """The drafter's passes have a cost that no one sequence bears, so each number is tried."""
        sharings = []
        for passes in sorted({bid.passes for own in bids for bid in own}):
            within = [[bid for bid in own if bid.passes <= passes] for own in bids]
            if all(within):
                spent = passes * self._costs.shared_draft
                sharings.append(share(within, self._costs, spent, rate))
                rate = sharings[-1].rate
        return max(sharings, key=lambda sharing: sharing.rate)

    def _draft_work(self) -> list[DraftWork]:
        pairs = zip(self._claims, self.depths, strict=True)
        return [DraftWork(c.member.reach.passes(depth), c.context) for c, depth in pairs if depth]


def _is_plain(award: Award) -> bool:
    return award.drafts == 0 and not award.bid.passes


def _drafts(award: Award) -> Drafts:
    if award.bid.ranking is None:
        return Drafts([])
    return award.bid.ranking.best(award.drafts)
