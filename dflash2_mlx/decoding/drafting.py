"""The steps of a cycle that choose its rows: plan, draft, propose, and learn from the result."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from ..drafter.config import TargetShape, check_fit
from ..drafter.lattice import Lattice, StartDevice
from ..drafter.model import Drafter
from ..drafter.mtp_head import MtpHead
from ..drafter.network import DraftNetwork
from ..errors import DFlashError, warn
from ..planning.bidders import Claim
from ..planning.planner import Plan, Planner
from ..proposers.copy import CopyProposer
from ..proposers.dflash import DFlashProposer
from ..proposers.lattice import HostLattice, draw_by, walk
from ..proposers.mtp import MtpProposer
from ..proposers.protocol import Depths, DraftRequest, LatticeProposer, Proposer
from ..sampling.acceptance import Token
from ..target.block import Block
from ..target.parts import find_parts, model_name
from ..target.target import Target
from .prefix import States
from .sequence import Batch, Sequence
from .settings import Settings
from .stored_planners import StoredPlanners

# A right drafter's first token is accepted a third of the time, even on sampled prose.
_DRAFTS_TO_JUDGE = 24
_USELESS_BELOW = 0.1


@dataclass
class Draft:
    """What the drafter gives in one cycle. It has only the sequences that it ran for."""

    walks: dict[Sequence, Block] = field(default_factory=dict)  # they stay on the device
    lattices: dict[Sequence, Lattice] = field(default_factory=dict)

    @property
    def for_host(self) -> list[tuple[mx.array | None, ...]]:
        """What must be evaluated before `on_host` is used."""
        return [lattice.for_host() for lattice in self.lattices.values()]

    @cached_property
    def on_host(self) -> dict[Sequence, HostLattice]:
        return {each: HostLattice.read(*own.on_host()) for each, own in self.lattices.items()}


class Drafting:
    """One model's proposers and planners, and what they have learned."""

    def __init__(
        self,
        target: Target,
        proposer: LatticeProposer | None,
        drafter: DraftNetwork | None,
        placeholder: int | None,
        clock: Callable[[], float],
    ) -> None:
        """`proposer` runs `drafter`. `placeholder` is the token of an image's rows."""
        self._proposer, self.copier = proposer, CopyProposer(placeholder)
        if proposer:
            planner = partial(Planner, proposer.depths, target.verdicts.takes_trees)
        else:  # copies are chains, and plain steps must not wait for the probe
            planner = partial(Planner, Depths(), takes_trees=False)
        self.planners = StoredPlanners(planner, target.model, drafter)
        self.stopwatch = Stopwatch(clock)
        self._mismatch = _MismatchWatch()
        self._was_exact = self._has_other_costs = False  # the latter, than the cycle before

    def new_states(self, only_for: Settings | None) -> States:
        """A new prefix's state for each proposer, or for those that these settings can ask."""
        proposers: list[Proposer[Any] | None] = [self.copier, self._proposer]
        if only_for and only_for.block_size == 1:
            proposers = []
        elif only_for and only_for.proposal == "copy":
            proposers = [self.copier]
        elif only_for and only_for.is_fixed_walk:
            proposers = [self._proposer]
        return {proposer: proposer.new_state() for proposer in proposers if proposer}

    def plan(self, batch: Batch) -> Plan:
        """Decides whom the drafter runs for, and how deep. The cycle's time counts from here."""
        self.stopwatch.start()
        exact = any(sequence.settings.is_exact for sequence in batch)
        self._has_other_costs, self._was_exact = exact != self._was_exact, exact
        planner = self.planners.of(batch[0].prefix.facts.options, exact)
        return planner.plan(list(map(self._claim, batch)))

    def draft(self, batch: Batch, plan: Plan, start_device: StartDevice) -> Draft:
        """Starts the drafter, once for the whole batch. Nothing is waited for."""
        depths = {each: depth for each, depth in zip(batch, plan.depths, strict=True) if depth}
        if not (depths and (proposer := self._proposer)):
            return Draft()
        self.stopwatch.draft_starts()
        requests = [_request(proposer, *each, proposer.can_sample) for each in depths.items()]
        drafted = zip(depths, requests, proposer.draft(requests, start_device), strict=True)
        lattices = {
            each: lattice.without(each.placeholder).drawn(request.draw)
            for each, request, lattice in drafted
        }
        walkers = [each for each in lattices if each.settings.is_fixed_walk]
        walks = walk([(each.tokens[-1], lattices.pop(each)) for each in walkers], proposer.kernels)
        draft = Draft(dict(zip(walkers, walks, strict=True)), lattices)
        start_device([block.drafts for block in walks], draft.for_host)
        return draft

    def propose(self, batch: Batch, plan: Plan, draft: Draft) -> list[Block]:
        """Each sequence's block, with the rows that the planner gives it."""
        lattices, blocks = list(map(draft.on_host.get, batch)), []
        if any(plan.depths):
            self.stopwatch.draft_is_done()
        for each, ranking in zip(batch, plan.choose(lattices), strict=True):
            block = each.started_block or draft.walks.get(each)
            blocks.append(each.revise(block or ranking.as_block(each.tokens[-1])))
        return blocks

    def learn(
        self,
        batch: Batch,
        plan: Plan,
        draft: Draft,
        blocks: list[Block],
        emitted: list[list[Token]],
    ) -> None:
        """Tells the planner what the cycle gave, and what it took as far as that is known."""
        for each, tokens in zip(batch, emitted, strict=True):
            if tokens and each in draft.on_host:
                self._mismatch.count(tokens[0].id == draft.on_host[each].best_first_token)
            elif tokens and each in draft.walks:
                self._mismatch.count(tokens[0].row is not None)

        early = [block.is_started_early for block in blocks]
        seconds = self.stopwatch.stop(
            is_plain=all(block.rows == 1 for block in blocks),
            began_early=any(early),
            began_next=any(each.started_block for each in batch),
        )
        ids = [[token.id for token in tokens] for tokens in emitted]
        # A pass that was started for another batch is not the one that was planned.
        is_unplanned = any(early) and (self._has_other_costs or not all(early))
        # A walk's time cannot be told from the pass's, and a first token's holds the prompt's end.
        if draft.walks or is_unplanned or any(each.cycles == 0 for each in batch):
            plan.learn(blocks, ids, None, None)
        else:
            plan.learn(blocks, ids, self.stopwatch.draft_seconds, seconds)

    def _claim(self, sequence: Sequence) -> Claim:
        copies, prefix = None, sequence.prefix
        if sequence.bidder.needs_copies:
            (copies,) = self.copier.draft([_request(self.copier, sequence, sequence.deepest)])
        context = prefix.facts.start + len(prefix.tokens)
        return Claim(sequence.bidder, context, sequence.deepest, copies)


class Stopwatch:
    """Times cycles. A run of plain steps is pipelined, so a lone one is timed as if it were."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self.draft_seconds: float | None = None
        self._clock = clock
        self._started = self._draft_started = self._built = self._stopped = 0.0

    def start(self) -> None:
        self._started, self.draft_seconds = self._clock(), None

    def draft_starts(self) -> None:
        self._draft_started = self._clock()

    def draft_is_done(self) -> None:
        self.draft_seconds = self._clock() - self._draft_started

    def graph_is_built(self) -> None:
        self._built = self._clock()

    def stop(self, is_plain: bool, began_early: bool, began_next: bool) -> float | None:
        """The cycle's seconds without the draft's, or None where the clock cannot tell."""
        previous, self._stopped = self._stopped, self._clock()
        seconds = self._stopped - self._started
        if began_early != began_next:
            return None  # the first or last of a pipelined run holds more or less than one pass
        if began_early:
            # The pass ran on while the caller had the last token, so a slow caller hides its end.
            away = self._started - previous
            return seconds + away if away < seconds else None
        if is_plain and self.draft_seconds is None:
            building = self._built - self._started
            return max(building, seconds - building)  # pipelined, the two would overlap
        return seconds - (self.draft_seconds or 0.0)


class _MismatchWatch:
    """Notices a drafter that has the right shape but was trained for another model."""

    def __init__(self) -> None:
        self._drafts = self._right = 0
        self._has_warned = False

    def count(self, first_was_right: bool) -> None:
        """Counts one draft, and warns once if too few have been right."""
        self._drafts += 1
        self._right += first_was_right
        useless = self._drafts >= _DRAFTS_TO_JUDGE and self._right < _USELESS_BELOW * self._drafts
        if useless and not self._has_warned:
            self._has_warned = True
            warn(
                f"The acceptance length stays near 1: the drafter was right in {self._right} of "
                f"{self._drafts} cycles, so it was probably trained for another model. The text "
                "is right, but no faster. `dflash2 models` lists the known pairs."
            )


def proposer_for(model: nn.Module, drafter: Any) -> LatticeProposer | None:
    """Refuses what is no drafter, and a drafter of another shape."""
    if drafter is None or isinstance(drafter, LatticeProposer):
        return drafter
    if not isinstance(drafter, Drafter | MtpHead):
        raise DFlashError(
            "draft_model must be a DFlash drafter, or DSpark or MTP, from `load_drafter` or "
            f"`load`, not a {type(drafter).__module__}.{type(drafter).__name__}."
        )
    parts = find_parts(model)
    model_type = getattr(model, "model_type", None)
    shape = TargetShape(parts.hidden_size, parts.vocab_size, parts.layers, model_type)
    check_fit(drafter.config, shape, "The drafter", model_name(model))
    if isinstance(drafter, MtpHead):
        return MtpProposer(model, drafter)
    return DFlashProposer(model, drafter)


def _request(
    proposer: Proposer[Any], sequence: Sequence, depth: int, samples: bool = False
) -> DraftRequest:
    draw = draw_by(sequence.rule, len(sequence.tokens)) if samples else None
    return DraftRequest(sequence.prefix.state_of(proposer), sequence.tokens[-1], depth, draw)
