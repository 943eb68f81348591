"""Who decides each block's drafts. Here, the two that need nothing on the host."""

from ..sampling.proposal import Proposal
from .drafting import Drafting


class Planner:
    """Plain decoding. `tokens` always ends with the anchor."""

    def propose(self, tokens: list[int], deepest: float) -> Proposal:
        """`deepest` is at least 1."""
        return Proposal.certain([])

    def rests(self, tokens: list[int]) -> bool:
        """Whether plain steps are best for now, so that the next may start before this one ends."""
        return True

    def learn(
        self, tokens: list[int], emitted: list[int], proposal: Proposal, seconds: float | None
    ) -> None:
        """After each cycle; `seconds` is its whole time, if known. `tokens` includes `emitted`."""


class FixedWalk(Planner):
    def __init__(self, drafting: Drafting, block_size: int) -> None:
        self._drafting, self._drafts = drafting, block_size - 1

    def propose(self, tokens: list[int], deepest: float) -> Proposal:
        return self._drafting.walk(tokens, int(min(self._drafts, deepest)))

    def rests(self, tokens: list[int]) -> bool:
        return False

    def learn(
        self, tokens: list[int], emitted: list[int], proposal: Proposal, seconds: float | None
    ) -> None:
        if len(proposal):
            self._drafting.record.count_draft(first_was_right=len(emitted) > 1)
