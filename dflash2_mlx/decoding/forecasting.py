"""Planners that read the lattice on the host, which takes a second wait in the cycle."""

from time import perf_counter

from ..sampling.proposal import Proposal
from .copying import ContextIndex
from .costs import Costs
from .drafting import Drafting
from .forecast import Calibrations, Forecast, Place
from .planner import Planner
from .policy import best_choice
from .tree import grow


class Forecasting(Planner):
    """Grows drafts on the host, from the lattice and copies, and learns from what follows."""

    def __init__(self, drafting: Drafting, branching: tuple[bool, ...]) -> None:
        self._drafting, self._branching = drafting, branching
        self._experience = drafting.experience
        self._calibrations = self._experience.calibrations
        self._index = ContextIndex()
        # The latest forecast is followed through plain steps too, which check it for free.
        self._watched: tuple[Forecast, Place] | None = None
        self._first_draft: int | None = None
        self._draft_seconds = 0.0

    def _draft(self, tokens: list[int], depth: int) -> Forecast:
        started = perf_counter()
        lattice = self._drafting.host_lattice(tokens, depth)
        self._draft_seconds = perf_counter() - started
        self._costs(tokens).record_draft(depth, self._draft_seconds)
        self._first_draft = lattice.candidates[0][lattice.probabilities[0, 0].argmax()]
        copies = self._index.copies(tokens)
        forecast = Forecast(self._calibrations, copies, lattice, self._drafting.trained_depth)
        self._watched = (forecast, Place())
        return forecast

    def _costs(self, tokens: list[int]) -> Costs:
        return self._experience.costs_at(self._drafting.start + len(tokens))

    def learn(
        self, tokens: list[int], emitted: list[int], proposal: Proposal, seconds: float | None
    ) -> None:
        # A lone row after a draft is not pipelined, so it says nothing of plain steps.
        if seconds is not None and (len(proposal) or self._first_draft is None):
            shape = (len(proposal) + 1, proposal.parents is not None)
            self._costs(tokens).record_pass(*shape, seconds - self._draft_seconds)
        if self._first_draft is not None:
            self._drafting.record.count_draft(first_was_right=emitted[0] == self._first_draft)
        self._draft_seconds, self._first_draft = 0.0, None
        for token in emitted:
            if self._watched:
                forecast, place = self._watched
                following = forecast.learn(place, token)
                self._watched = (forecast, following) if following else None


class FixedRows(Forecasting):
    """The same number of rows in every block: a tree, or the better of a tree and a chain."""

    def __init__(self, drafting: Drafting, branching: tuple[bool, ...], block_size: int) -> None:
        super().__init__(drafting, branching)
        self._calibrations = Calibrations.fresh()  # so that a prompt always drafts the same way
        self._drafts = block_size - 1

    def propose(self, tokens: list[int], deepest: float) -> Proposal:
        forecast = self._draft(tokens, self._drafting.trained_depth)
        options = [grow(forecast, self._drafts, deepest, kind, 0.0) for kind in self._branching]
        costs, spent = self._costs(tokens), self._draft_seconds
        filled = [best_choice([each], costs, [len(each.tokens) + 1]) for each in options]
        choice = max(filled, key=lambda choice: choice.rate(spent))
        return choice.drafts.proposal(choice.count)

    def rests(self, tokens: list[int]) -> bool:
        return False
