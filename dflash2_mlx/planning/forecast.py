"""What may follow one sequence's anchor: its lattice and its copies, as chances of tokens."""

from typing import NamedTuple

from ..proposers.copy import Copies, Copy, Path
from ..proposers.lattice import HostLattice
from .calibration import Calibration


class Node(NamedTuple):
    """The end of a path of drafts. The default is the anchor."""

    path: Path = ()
    slot: int | None = 0  # its token among the lattice's candidates; None once it has left them
    copied: Copy | None = None  # its token, if a copy gave that


# A token's chance, and its node's `slot` and `copied`. Most never become a node.
Successor = tuple[float, int | None, Copy | None]


class Forecast:
    def __init__(
        self, calibration: Calibration, copies: Copies | None, lattice: HostLattice | None = None
    ) -> None:
        self._calibration, self._trust, self._copies = calibration, calibration.trust, copies
        self._candidates = lattice.candidates if lattice else []
        self._stem = lattice.stem if lattice else None
        if lattice:
            self._probabilities = lattice.probabilities.clip(0, 1)

    def successors(self, node: Node, chance: float, least: float) -> dict[int, Successor]:
        """The tokens that may follow `node`, whose own chance is `chance`.

        Each comes with the chance of its whole path. Those under `least` are left out.
        """
        candidates, probabilities = self._row(node)
        found: dict[int, Successor] = {}
        scale = chance * self._trust
        if copy := self._copy(node):
            slot, opinion = self._opinion(copy.token, candidates, probabilities)
            copy_chance = self._calibration.copy_chance(copy.matched, opinion)
            if chance * copy_chance >= least:
                found[copy.token] = (chance * copy_chance, slot, copy)
            # The other candidates share what the copy leaves.
            scale *= min((1 - copy_chance) / (1 - (opinion or 0.0)), 1.0)
        for slot, probability in enumerate(probabilities):
            if probability * scale >= least:
                found.setdefault(candidates[slot], (probability * scale, slot, None))
        return found

    def learn(self, node: Node, token: int) -> Node | None:
        """Tells the calibration that `token` followed `node`. Gives its node, if it has one."""
        candidates, probabilities = self._row(node)
        if candidates:
            best = max(probabilities)
            self._calibration.learn_favourite(best, candidates[probabilities.index(best)] == token)
        copied = None
        if copy := self._copy(node):
            _, opinion = self._opinion(copy.token, candidates, probabilities)
            self._calibration.learn_copy(copy.matched, opinion, copy.token == token)
            if copy.token == token:
                copied = copy
        slot, _ = self._opinion(token, candidates, probabilities)
        if slot is None and copied is None:
            return None
        return Node((*node.path, token), slot, copied)

    def _row(self, node: Node) -> tuple[list[int], list[float]]:
        """The lattice's candidates after `node` and their probabilities; none after a leaf."""
        depth = len(node.path)
        if node.slot is None or depth >= len(self._candidates):
            return [], []
        if self._stem and depth and node.slot != self._stem[depth - 1]:
            return [], []
        return self._candidates[depth], self._probabilities[depth, node.slot].tolist()

    def _copy(self, node: Node) -> Copy | None:
        """A path that leaves one copy, or starts with none, may join another."""
        if self._copies is None:
            return None
        if node.copied:
            return self._copies.follow(node.copied, node.path)
        return self._copies.find(node.path)

    def _opinion(
        self, token: int, candidates: list[int], probabilities: list[float]
    ) -> tuple[int | None, float | None]:
        """The slot of `token` in a row, and the drafter's chance for it."""
        if not candidates:
            return None, None
        if token not in candidates:
            return None, 0.0
        slot = candidates.index(token)
        return slot, probabilities[slot] * self._trust
