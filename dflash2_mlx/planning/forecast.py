"""Joins one sequence's lattice and copies into the chances of the tokens that may come next."""

from typing import NamedTuple

from ..proposers.copy import Copies, Copy, Path
from ..proposers.lattice import HostLattice
from .calibration import Calibration


class Node(NamedTuple):
    """The end of a path of drafts. The default is the anchor."""

    path: Path = ()
    slot: int | None = 0  # its token's index among the lattice's candidates; None if not one
    copied: Copy | None = None  # the copy that gave its token, if one did


# A token's chance, and its node's `slot` and `copied`. It is a plain tuple for speed.
Successor = tuple[float, int | None, Copy | None]


class Forecast:
    """What may follow the anchor, and any path of drafts after it."""

    def __init__(
        self, calibration: Calibration, copies: Copies | None, lattice: HostLattice | None = None
    ) -> None:
        self._calibration, self._copies = calibration, copies
        self._candidates = lattice.candidates if lattice else []
        self._trusts = [calibration.trust_at(row + 1) for row in range(len(self._candidates))]
        self._stem = lattice.stem if lattice else None
        if lattice:
            self._probabilities = lattice.probabilities.clip(0, 1)

    def successors(self, node: Node, chance: float, least: float) -> dict[int, Successor]:
        """The tokens that may follow `node`, whose own chance is `chance`.

        Each comes with the chance of its whole path. Those under `least` are left out.
        """
        candidates, probabilities = self._candidates_after(node)
        found: dict[int, Successor] = {}
        scale = chance * self._trusts[len(node.path)] if candidates else 0.0
        if copy := self._copy(node):
            slot, drafter_chance = self._look_up(copy.token, candidates, probabilities)
            copy_chance = self._calibration.copy_chance(copy.matched, drafter_chance)
            if chance * copy_chance >= least:
                found[copy.token] = (chance * copy_chance, slot, copy)
            # The drafter's other candidates share the chance that the copy is wrong.
            scale *= min((1 - copy_chance) / (1 - (drafter_chance or 0.0)), 1.0)
        for slot, probability in enumerate(probabilities):
            if probability * scale >= least:
                found.setdefault(candidates[slot], (probability * scale, slot, None))
        return found

    def learn(self, node: Node, token: int) -> Node | None:
        """Tells the calibration that `token` followed `node`. Gives its node, if it has one."""
        candidates, probabilities = self._candidates_after(node)
        if candidates:
            best = max(probabilities)
            is_right = candidates[probabilities.index(best)] == token
            self._calibration.learn_drafter(len(node.path) + 1, best, is_right)
        copied = None
        if copy := self._copy(node):
            _, drafter_chance = self._look_up(copy.token, candidates, probabilities)
            self._calibration.learn_copy(copy.matched, drafter_chance, copy.token == token)
            if copy.token == token:
                copied = copy
        slot, _ = self._look_up(token, candidates, probabilities)
        if slot is None and copied is None:
            return None
        return Node((*node.path, token), slot, copied)

    def _candidates_after(self, node: Node) -> tuple[list[int], list[float]]:
        """The lattice's candidates after `node` and their probabilities, if it has any."""
        depth = len(node.path)
        if node.slot is None or depth >= len(self._candidates):
            return [], []
        if self._stem and depth and node.slot != self._stem[depth - 1]:
            return [], []
        return self._candidates[depth], self._probabilities[depth, node.slot].tolist()

    def _copy(self, node: Node) -> Copy | None:
        """The copied token after `node`: from the copy that it is on, or else from a new match."""
        if self._copies is None:
            return None
        if node.copied:
            return self._copies.follow(node.copied, node.path)
        return self._copies.find(node.path)

    def _look_up(
        self, token: int, candidates: list[int], probabilities: list[float]
    ) -> tuple[int | None, float | None]:
        """The slot of `token` among the candidates, and the drafter's chance for it."""
        if not candidates:
            return None, None
        if token not in candidates:
            return None, 0.0
        slot = candidates.index(token)
        return slot, probabilities[slot] * self._trusts[0]
