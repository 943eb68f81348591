"""What may follow one sequence's anchor: its lattice and copies, with the chance of each token."""

from typing import NamedTuple

from ..proposers.copy import Copies, Copy, Path
from ..proposers.lattice import HostLattice
from .calibration import Calibration


class Node(NamedTuple):
    """The end of a path of drafts. The default is the anchor."""

    path: Path = ()
    slot: int | None = 0  # its token among the lattice's candidates; None once it has left them
    copied: Copy | None = None  # its token, if a copy gave that


# A token's chance, and then its `token`, `slot` and `copied`. A bare tuple, as there are many.
Successor = tuple[float, int, int | None, Copy | None]


class Forecast:
    def __init__(
        self, calibration: Calibration, copies: Copies | None, lattice: HostLattice | None = None
    ) -> None:
        self._calibration, self._copies, self._lattice = calibration, copies, lattice
        self._successors: dict[Path, list[Successor]] = {}

    def successors(self, node: Node) -> list[Successor]:
        """The tokens that may follow `node`, likeliest first, with their chances if it is right."""
        if node.path not in self._successors:
            self._successors[node.path] = self._find_successors(node)
        return self._successors[node.path]

    def learn(self, node: Node, token: int) -> Node | None:
        """Tells the calibration that `token` followed `node`. Gives its node, if it has one."""
        candidates, chances = self._candidates(node)
        slot = candidates.index(token) if token in candidates else None
        if self._lattice and candidates:
            probabilities = self._lattice.probabilities[len(node.path), node.slot]
            self._calibration.learn_candidates(probabilities, slot)
        copied = None
        if copy := self._copy(node):
            opinion = _opinion(copy.token, candidates, chances)
            self._calibration.learn_copy(copy.matched, opinion, token == copy.token)
            if token == copy.token:
                copied = copy
        if slot is None and copied is None:
            return None
        return Node((*node.path, token), slot, copied)

    def _find_successors(self, node: Node) -> list[Successor]:
        candidates, chances = self._candidates(node)
        found: dict[int, Successor] = {}
        rest = 1.0
        if copy := self._copy(node):
            opinion = _opinion(copy.token, candidates, chances)
            chance = self._calibration.copy_chance(copy.matched, opinion)
            slot = candidates.index(copy.token) if opinion else None
            found[copy.token] = (chance, copy.token, slot, copy)
            # The other candidates share what the copy leaves.
            rest = min(1.0, (1 - chance) / (1 - (opinion or 0.0)))
        for slot, token in enumerate(candidates):
            if token not in found:
                found[token] = (chances[slot] * rest, token, slot, None)
        return sorted(found.values(), reverse=True)

    def _candidates(self, node: Node) -> tuple[list[int], list[float]]:
        """The lattice's tokens after `node` and their chances; none where it has ended."""
        lattice, depth = self._lattice, len(node.path)
        if lattice is None or node.slot is None or depth >= len(lattice.candidates):
            return [], []
        chances = self._calibration.candidate_chances(lattice.probabilities[depth, node.slot])
        return lattice.candidates[depth], chances.tolist()

    def _copy(self, node: Node) -> Copy | None:
        """A path that leaves one copy, or starts with none, may join another."""
        if self._copies is None:
            return None
        if node.copied:
            return self._copies.follow(node.copied, node.path)
        return self._copies.find(node.path)


def _opinion(token: int, candidates: list[int], chances: list[float]) -> float | None:
    """The chance that the lattice gives `token`; None where there is no lattice."""
    if not candidates:
        return None
    return chances[candidates.index(token)] if token in candidates else 0.0
