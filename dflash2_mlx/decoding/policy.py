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


@dataclass(frozen=True)
class Choice:
    drafts: Drafts
    count: int
    seconds: float  # expected, without the drafter's

    @property
    def tokens(self) -> float:
        return self.drafts.expected[self.count]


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
    return max(choices, key=lambda choice: choice.tokens / (spent + choice.seconds))


class DraftingValue:
    """The time that a lattice has lately saved over doing without, before the drafter's own.

    In plain steps, so that it holds as the context grows.
    """

    def __init__(self) -> None:
        cases = len(_COPY_SPEED_EDGES) + 1
        self._saved = [1.0] * cases
        self._idle = [0.0] * cases

    def restart(self) -> None:
        """New text may draft better than the last did, so a cheap trial comes at once."""
        self._idle = [float(_PAUSE)] * len(self._idle)

    def worth_drafting(self, undrafted: Choice, plain: float, draft: float) -> bool:
        case = _case(undrafted, plain)
        loss = draft / plain + _MARGIN - self._saved[case]
        return loss < self._idle[case] * _TRIAL_SHARE

    def is_close(self, plain: float, draft: float) -> bool:
        """Whether drafting beats plain steps so narrowly that a stale timing could decide."""
        return self._saved[0] - draft / plain < _CLOSE

    def skipped(self, undrafted: Choice, plain: float) -> None:
        self._idle[_case(undrafted, plain)] += undrafted.seconds / plain

    def drafted(self, undrafted: Choice, tokens: float, seconds: float, plain: float) -> None:
        """The tokens as expected, which is steadier than as emitted. The seconds as measured,
        since the size that was chosen is the one whose estimate was most hopeful."""
        case = _case(undrafted, plain)
        saved = tokens * undrafted.seconds / undrafted.tokens - seconds
        weight = _NEWEST_WEIGHT + _WEIGHT_AFTER_PAUSE * min(self._idle[case] / _PAUSE, 1)
        self._saved[case] += weight * (max(saved / plain, -_CLOSE) - self._saved[case])
        self._idle[case] = 0.0


def _case(undrafted: Choice, plain: float) -> int:
    return bisect(_COPY_SPEED_EDGES, undrafted.tokens * plain / undrafted.seconds)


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
