"""The two decisions of a cycle on `auto`: whether to run the drafter, and which rows to verify."""

from bisect import bisect
from collections.abc import Sequence
from dataclasses import dataclass

from .costs import Costs
from .tree import Drafts

# Sparse where neighbours cost alike, so that each size is used often enough to be timed.
SIZES = (1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 16, 20, 24, 32, 48, 64)

# The share of time spent on trying a drafter that does not pay.
_TRIAL_SHARE = 0.012
# Hard and easy tokens alternate within any text, so one cycle counts for little. After a pause,
# here in plain steps, the earlier ones count for less.
_NEWEST_WEIGHT, _WEIGHT_AFTER_PAUSE, _PAUSE = 0.07, 0.3, 40
# In plain steps a cycle: what drafting must gain, and the gain under which it is a close call.
_MARGIN = 0.05
_CLOSE = 0.3
_TRY_THE_OTHER_EVERY = 8
# The drafter adds less where copying is already fast: these speeds, over plain, part the cases.
_COPY_SPEED_EDGES = (1.3, 2.5, 5.0)
# By rows, if four drafts in five are right.
_GOOD_DRAFTER_TOKENS = {rows: (1 - 0.8**rows) / 0.2 for rows in (1, 2, 4, 8)}
_DEAR_ROWS = 0.75  # where even that saves less than this, in plain steps


@dataclass(frozen=True)
class Choice:
    drafts: Drafts
    count: int
    seconds: float  # expected, without the drafter's

    @property
    def tokens(self) -> float:
        return self.drafts.expected[self.count]

    def rate(self, spent: float) -> float:
        return self.tokens / (spent + self.seconds)


def best_choice(
    options: Sequence[Drafts], costs: Costs, sizes: Sequence[int], spent: float = 0.0
) -> Choice:
    """The most expected tokens per second, with `spent` seconds gone on drafting."""
    curves = {branches: costs.curve(sizes, branches) for branches in (False, True)}
    choices = (
        Choice(drafts, rows - 1, curves[drafts.branches(rows - 1)][rows])
        for drafts in options
        for rows in sizes
        if rows - 1 <= len(drafts.tokens)
    )
    return max(choices, key=lambda choice: choice.rate(spent))


class DraftingValue:
    """The time that a lattice has lately saved over doing without, before the drafter's own.

    In plain steps, so that it holds as the context grows.
    """

    def __init__(self) -> None:
        self._cases = [_Savings() for _ in range(len(_COPY_SPEED_EDGES) + 1)]

    def restart(self) -> None:
        """New text may draft better than the last did, so a cheap trial comes at once."""
        for case in self._cases:
            case.idle = max(case.idle, _PAUSE)

    def worth_drafting(self, undrafted: Choice, costs: Costs, depth: int) -> bool:
        case, hope = self._case(undrafted, costs), _hope(costs)
        # A first draft may include a kernel's build. Where rows are dear, it is believed anyway.
        draft = costs.draft(depth, samples=2 if hope > _DEAR_ROWS else 1) / costs.plain
        return draft + _MARGIN - case.saved(hope) < case.idle * _TRIAL_SHARE

    def certainty(self, costs: Costs, depth: int) -> float:
        """1 where drafting beats plain steps so narrowly that a poor timing could decide."""
        lead = self._cases[0].saved(_hope(costs)) - costs.draft(depth) / costs.plain
        return max(lead / _CLOSE, 1.0) ** 2

    def skipped(self, undrafted: Choice, costs: Costs) -> None:
        self._case(undrafted, costs).idle += undrafted.seconds / costs.plain

    def drafted(self, undrafted: Choice, tokens: float, seconds: float, costs: Costs) -> None:
        """The tokens as expected, which is steadier than as emitted. The seconds as measured,
        since the size that was chosen is the one whose estimate was most hopeful."""
        saved = tokens * undrafted.seconds / undrafted.tokens - seconds
        self._case(undrafted, costs).add(max(saved / costs.plain, -_CLOSE))

    def _case(self, undrafted: Choice, costs: Costs) -> "_Savings":
        speed = undrafted.tokens * costs.plain / undrafted.seconds
        return self._cases[bisect(_COPY_SPEED_EDGES, speed)]


@dataclass
class _Savings:
    measured: float = 0.0
    unknown: float = 1.0  # the weight that no measurement has taken yet
    idle: float = 0.0  # since the last draft

    def saved(self, hope: float) -> float:
        return self.measured + self.unknown * hope

    def add(self, saved: float) -> None:
        weight = _NEWEST_WEIGHT + _WEIGHT_AFTER_PAUSE * min(self.idle / _PAUSE, 1)
        self.measured += weight * (saved - self.measured)
        self.unknown *= 1 - weight
        self.idle = 0.0


def _hope(costs: Costs) -> float:
    """What a good drafter would save at this machine's cost of rows, up to one step."""
    curve = costs.curve(_GOOD_DRAFTER_TOKENS.keys(), False)
    return min(max(n - curve[rows] / curve[1] for rows, n in _GOOD_DRAFTER_TOKENS.items()), 1.0)


class DeepDrafting:
    """Whether to draft past the trained size, where the last cycles filled it.

    A longer block also changes its early rows, so only trying both tells which is faster.
    """

    def __init__(self) -> None:
        self._speeds: dict[bool, float] = {}
        self._occasions = 0

    def choose(self) -> bool:
        self._occasions += 1
        if untried := {False, True} - self._speeds.keys():
            return min(untried)
        deep_is_faster = self._speeds[True] > self._speeds[False]
        return deep_is_faster != (self._occasions % _TRY_THE_OTHER_EVERY == 0)

    def learn(self, deep: bool, speed: float) -> None:
        former = self._speeds.get(deep, speed)
        self._speeds[deep] = former + _WEIGHT_AFTER_PAUSE * (speed - former)
