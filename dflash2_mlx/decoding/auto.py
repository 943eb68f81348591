"""`block_size="auto"`"""

from ..sampling.proposal import Proposal
from .costs import Costs
from .drafting import Drafting
from .forecast import Forecast, Place
from .forecasting import Forecasting
from .ledger import Ledger
from .policy import SIZES, Choice, best_choice
from .tree import grow

# A draft with less chance than this does not repay its row on any machine.
_LEAST_CHANCE = 0.01
# Drafting goes past the trained size after this many cycles that filled it.
_FULL_CYCLES = 2
_MOST_UNTIMED = 5  # steps in a row


class Auto(Forecasting):
    """In each cycle, whatever is expected to give the most tokens per second."""

    def __init__(self, drafting: Drafting, branching: tuple[bool, ...]) -> None:
        super().__init__(drafting, branching)
        self._value = self._experience.drafting_value
        self._value.restart()
        self._ledger = Ledger()
        self._steps = 1.0  # this cycle's usual cost; the clock's might include a kernel's build
        self._full_cycles = self._untimed = 0
        self._drafted: tuple[Choice, Choice] | None = None  # without the lattice, and with
        self._plan: tuple[int, Forecast, Choice, bool] | None = None

    def propose(self, tokens: list[int], deepest: float) -> Proposal:
        forecast, choice, drafts = self._plan_for(tokens)
        costs = self._costs(tokens)
        if drafts:
            choice = self._best_with_drafter(tokens, choice, deepest)
        elif choice.count > deepest:
            choice = self._best(forecast, costs, (False,), 0.0, deepest)
        draft = costs.draft(self._drafting.trained_depth) if drafts else 0.0
        self._steps = (draft + choice.seconds) / costs.plain
        return choice.drafts.proposal(choice.count)

    def rests(self, tokens: list[int]) -> bool:
        if self._untimed >= _MOST_UNTIMED and not self._costs(tokens).knows_plain:
            return False  # the caller is too slow for pipelined steps to be timed
        _, choice, drafts = self._plan_for(tokens)
        return choice.count == 0 and not drafts

    def learn(
        self, tokens: list[int], emitted: list[int], proposal: Proposal, seconds: float | None
    ) -> None:
        costs = self._costs(tokens)
        self._ledger.enter(len(emitted), self._steps)
        if self._drafted and seconds is not None:
            undrafted, choice = self._drafted
            self._value.drafted(undrafted, choice.tokens, seconds - self._draft_seconds, costs)
            if not undrafted.count:
                costs.doubt_plain(self._value.certainty(costs, self._drafting.trained_depth))
        self._drafted, self._steps = None, 1.0
        super().learn(tokens, emitted, proposal, seconds)
        if self._untimed < _MOST_UNTIMED:
            self._untimed = self._untimed + 1 if seconds is None and not costs.knows_plain else 0
        filled = len(emitted) > self._drafting.trained_depth
        self._full_cycles = self._full_cycles + 1 if filled else 0

    def _plan_for(self, tokens: list[int]) -> tuple[Forecast, Choice, bool]:
        """The forecast and the best choice without the drafter, and whether to draft."""
        if self._plan is None or self._plan[0] != len(tokens):
            costs = self._costs(tokens)
            forecast = Forecast(self._calibrations, self._index.copies(tokens))
            depth = self._drafting.trained_depth
            choice = self._best(forecast, costs, (False,), 0.0, SIZES[-1] * costs.knows_plain)
            may_draft = costs.knows_plain and self._ledger.has_credit
            drafts = may_draft and self._value.worth_drafting(choice, costs, depth)
            if not drafts:
                self._value.skipped(choice, costs)
                self._watched = self._watched or (forecast, Place())
            self._plan = (len(tokens), forecast, choice, drafts)
        return self._plan[1:]

    def _best(
        self,
        forecast: Forecast,
        costs: Costs,
        kinds: tuple[bool, ...],
        spent: float,
        deepest: float,
    ) -> Choice:
        sizes = [rows for rows in SIZES if rows <= costs.widest_to_try]
        options = [grow(forecast, sizes[-1] - 1, deepest, kind, _LEAST_CHANCE) for kind in kinds]
        return best_choice(options, costs, sizes, spent)

    def _best_with_drafter(self, tokens: list[int], undrafted: Choice, deepest: float) -> Choice:
        costs, trained = self._costs(tokens), self._drafting.trained_depth
        filling, deep_drafting = self._full_cycles >= _FULL_CYCLES, self._experience.deep_drafting
        deep = filling and deep_drafting.choose()
        depth = min(2 * trained + 1, SIZES[-1] - 1) if deep else trained
        forecast = self._draft(tokens, depth)
        spent = costs.draft(depth) or costs.draft(trained)
        choice = self._best(forecast, costs, self._branching, spent, deepest)
        self._drafted = (undrafted, choice)
        if filling:
            deep_drafting.learn(deep, choice.rate(spent) * costs.plain)
        return choice
