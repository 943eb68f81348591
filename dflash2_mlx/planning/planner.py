"""Decides, for each cycle of a batch, whom the drafter runs for and which drafts are verified.

Each reply has a `Bidder`, which says how many tokens it expects from each kind and size of block.
`Costs` says how long those take, and `share_rows` picks the bids with the most tokens per second.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any, Literal

from ..proposers.lattice import HostLattice
from ..proposers.protocol import Depths
from ..target.block import Block
from .bidders import AutoBidder, Bidder, Claim, FixedBidder, TrackRecord
from .costs import Costs, DraftWork, PassWork
from .ranking import NO_DRAFTS, Ranking
from .sharing import Bid, share_rows

# Drafts are right more or less often with each. A caller's own sampler hides its temperature.
SamplerKind = Literal["greedy", "shared noise", "hidden"]
# A plain trial is a plain step that is taken only to time it.
_CycleKind = Literal["drafts", "plain", "plain trial"]

_BRANCHINGS = {"walk": (False,), "copy": (False,), "tree": (True,), "auto": (False, True)}
# To save the host's time, a draft is not ranked if it would repay less than this share of a row.
_LEAST_REPAID = 0.3
# The share of tokens that may be lost on timing plain steps: after one timing, and in the long run.
_FIRST_TRIAL_SHARE, _LASTING_TRIAL_SHARE = 0.05, 0.002
_EARLY_TRIALS = 5  # after which the first share has fallen to the lasting one
# Once the drafter has been chosen this often in a row, it starts before the bids are compared, so
# that the device does not wait. A single choice may have been only a trial.
_STEADY_DRAFTS = 4


@dataclass
class _PlainStepTrials:
    """How often a plain step has been timed, and how long ago. Its fields' names are stored."""

    count: int = 0
    tokens_since: int = 0

    @property
    def allowance(self) -> float:
        """How many tokens may be lost on timing another. It grows faster while there are few
        timings, as the first may have been a stall."""
        return self.tokens_since * max(_FIRST_TRIAL_SHARE / self.count**2, _LASTING_TRIAL_SHARE)


class Planner:
    """One for a loaded model. What it learns from one reply serves all later ones."""

    def __init__(self, depths: Depths, takes_trees: bool) -> None:
        """`depths` are those that the drafter offers, and `takes_trees` is said of the target."""
        self.depths, self._takes_trees = depths, takes_trees
        self.costs, self.plain_trials = Costs(depths.usual_rows), _PlainStepTrials()
        # Updates of the costs, put off so that they can run while the device drafts.
        self.pending_updates: list[Callable[[], None]] = []
        self._records: dict[SamplerKind, TrackRecord] = defaultdict(partial(TrackRecord, depths))

    def measured(self) -> dict[str, Any]:
        """What it knows of the machine, as JSON can hold it. That says nothing of any text."""
        self.update_costs()
        return {"costs": self.costs.learned(), "plain_timings": asdict(self.plain_trials)}

    def resume(self, measured: dict[str, Any]) -> None:
        """Takes over what an earlier planner has `measured`. Call it before making any bidder."""
        costs, trials = self.costs.resumed(measured["costs"]), measured["plain_timings"]
        self.costs, self.plain_trials = costs, _PlainStepTrials(**trials)
        if self.plain_trials.count:  # the early trials are not to be made again
            self.plain_trials.count = max(self.plain_trials.count, _EARLY_TRIALS)

    def new_bidder(
        self,
        block_size: int | Literal["auto"],
        proposal: Literal["walk", "tree", "auto", "copy"],
        sampler: SamplerKind,
    ) -> Bidder:
        """The bidder for a new reply. The planner does not hold it, so it can just be dropped."""
        depths = Depths() if proposal == "copy" else self.depths
        has_drafter = depths.choices[-1] > 0
        branchings = _BRANCHINGS[proposal] if self._takes_trees and has_drafter else (False,)
        if block_size == "auto":
            return AutoBidder(self.costs, depths, branchings, self._records[sampler])
        if block_size == 1 or proposal == "walk":
            return Bidder(self.costs, depths, block_size - 1 if has_drafter else 0)
        return FixedBidder(self.costs, depths, branchings, block_size - 1)

    def plan(self, claims: Sequence[Claim]) -> "Plan":
        return Plan(self, claims)

    def update_costs(self) -> None:
        while self.pending_updates:
            self.pending_updates.pop(0)()


class Plan:
    """The planner's choices in one cycle.

    The cycle starts the drafter to `depths`, calls `compare_bids` while that runs, gets the drafts
    from `choose`, verifies them, and reports back with `learn`.

    Attributes:
        depths: For each claim, how deep the drafter drafts for it; 0 if it does not.
        may_pipeline: Whether plain steps are best for now, so that the next step may start before
            the host has read this one's tokens.
    """

    def __init__(self, planner: Planner, claims: Sequence[Claim]) -> None:
        self._planner, self._costs, self._claims = planner, planner.costs, claims
        for claim in claims:
            claim.bidder.costs = planner.costs
        drafting = [claim.bidder for claim in claims if not claim.bidder.is_always_plain]
        self._has_choices = self._has_bids_to_compare = bool(drafting)
        self._kind: _CycleKind = "drafts" if drafting else "plain"
        if any(bidder.drafted_in_a_row < _STEADY_DRAFTS for bidder in drafting):
            self._kind = self._choose_passes()
        self.may_pipeline = self._kind == "plain"  # a pipelined trial might not be timed
        self.depths = [
            claim.bidder.depth(claim.deepest) if claim.bidder.drafted_in_a_row else 0
            for claim in claims
        ]

    def compare_bids(self) -> None:
        """Compares the bids, if the drafter was started without that. Should they show that it no
        longer pays, this cycle still uses its drafts, and the next one compares them first."""
        if self._has_bids_to_compare:
            self._choose_passes()

    def choose(self, lattices: Sequence[HostLattice | None]) -> list[Ranking]:
        """For each claim, the drafts to verify. A fixed walk has no lattice here, and gets none."""
        self.compare_bids()
        if self._kind != "drafts":
            return [NO_DRAFTS] * len(self._claims)
        bids = [
            claim.bidder.bids_after_draft(claim, lattice, self._least_chance)
            for claim, lattice in zip(self._claims, lattices, strict=True)
        ]
        draft_seconds = self._costs.draft_seconds(self._draft_work())
        chosen, _ = share_rows(bids, self._costs, draft_seconds, self._rate)
        return [bid.ranking.best(bid.fewest) for bid in chosen]

    def learn(
        self,
        blocks: Sequence[Block],
        emitted: Sequence[list[int]],
        draft_seconds: float | None,
        pass_seconds: float | None,
    ) -> None:
        """Takes in what was verified, each sequence's new tokens, and the cycle's timings.

        `pass_seconds` is all of the cycle but the drafter's part. None means unknown.
        """
        if not self._has_choices:
            return
        trials, updates, work = self._planner.plain_trials, self._planner.pending_updates, []
        for claim, block, tokens in zip(self._claims, blocks, emitted, strict=True):
            claim.bidder.learn(tokens)
            work.append(PassWork(block.rows, bool(block.parents), claim.context))
            trials.tokens_since += len(tokens)
        if draft_seconds is not None:
            drafted = self._draft_work()
            if not self._costs.built_kernels(drafted, draft_seconds):
                updates.append(partial(self._costs.learn_draft, drafted, draft_seconds))
        if pass_seconds is not None:
            updates.append(partial(self._costs.learn_pass, work, pass_seconds))
            if not any(self.depths) and all(each.rows == 1 for each in work):
                trials.count += 1
                trials.tokens_since = 0

    def _choose_passes(self) -> _CycleKind:
        """Compares the bids before the draft, and tells each bidder its passes of the drafter.

        It also sets the rate and the least chance by which `choose` then judges drafts.
        """
        self._has_bids_to_compare = False
        self._planner.update_costs()
        claims, costs = self._claims, self._costs
        plain_rate = len(claims) / costs.plain_step_seconds([claim.context for claim in claims])
        self._least_chance = _LEAST_REPAID * costs.mean_row_seconds * plain_rate
        bids = [claim.bidder.bids_before_draft(claim, self._least_chance) for claim in claims]
        chosen, self._rate = self._best_over_passes(bids, plain_rate)
        is_plain_best = all(bid.allows_plain_step for bid in chosen)
        is_trial = self._should_time_plain_step(bids, plain_rate, is_plain_best)
        for claim, bid in zip(claims, chosen, strict=True):
            claim.bidder.grant(None if is_trial or not bid.passes else bid)
        if is_trial:
            return "plain trial"
        return "plain" if is_plain_best else "drafts"

    def _should_time_plain_step(
        self, bids: list[list[Bid]], plain_rate: float, is_plain_best: bool
    ) -> bool:
        """Whether to take a plain step only for its timing: at first, and then now and again.

        The closer plain steps are to being the best choice, the sooner that is.
        """
        if not any(isinstance(claim.bidder, AutoBidder) for claim in self._claims):
            return False
        if not all(own[0].allows_plain_step for own in bids):
            return False  # a reply with a fixed block size must get its drafts
        trials = self._planner.plain_trials
        if not trials.count:
            return True
        tokens = len(bids) + trials.allowance
        return not is_plain_best and plain_rate * tokens / len(bids) > self._rate

    def _best_over_passes(self, bids: list[list[Bid]], rate: float) -> tuple[list[Bid], float]:
        """The best bids and their rate. The sequences share the drafter's passes, so no one bid can
        hold their cost, and the rows are shared out once for each number of passes."""
        results = []
        for passes in sorted({bid.passes for own in bids for bid in own}):
            within = [[bid for bid in own if bid.passes <= passes] for own in bids]
            if all(within):
                draft_seconds = passes * self._costs.drafter_seconds
                chosen, rate = share_rows(within, self._costs, draft_seconds, rate)
                results.append((chosen, rate))
        return max(results, key=lambda result: result[1])

    def _draft_work(self) -> list[DraftWork]:
        offered, pairs = self._planner.depths, zip(self._claims, self.depths, strict=True)
        return [DraftWork(offered.passes(d), c.context, offered.size(d)) for c, d in pairs if d]
