"""What may follow the anchor, on the host: the lattice, copies, and the chance of each step."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from .calibration import CopyCalibration, LatticeCalibration
from .copying import Copies, Copy, Path

_DEEPEST_WATCHED = 64  # no block is longer


@dataclass(frozen=True)
class HostLattice:
    candidates: list[list[int]]  # [depth][k]
    probabilities: np.ndarray  # [depth, predecessor, candidate]


@dataclass(frozen=True)
class Calibrations:
    trained: LatticeCalibration
    deeper: LatticeCalibration  # past the trained block size
    copy: CopyCalibration

    @classmethod
    def fresh(cls) -> "Calibrations":
        return cls(LatticeCalibration(), LatticeCalibration(), CopyCalibration())


class Place(NamedTuple):
    """Where a path stands. The default is the anchor."""

    path: Path = ()
    slot: int | None = 0  # its last token among the lattice's candidates; None once it has left
    copied: Copy | None = None  # its last token, if a copy gave that

    @property
    def depth(self) -> int:
        return len(self.path)


class Step(NamedTuple):
    chance: float
    place: Place


class Forecast:
    def __init__(
        self,
        calibrations: Calibrations,
        copies: Copies,
        lattice: HostLattice | None = None,
        trained_depth: int = 0,
    ) -> None:
        self._calibrations, self._copies, self._trained_depth = calibrations, copies, trained_depth
        self._lattice = lattice or HostLattice([], np.zeros((0, 1, 1)))
        probabilities = self._lattice.probabilities
        self._chances = np.concatenate(
            [
                calibrations.trained.chances(probabilities[:trained_depth]),
                calibrations.deeper.chances(probabilities[trained_depth:]),
            ]
        )

    def steps(self, place: Place, floor: float) -> Iterator[Step]:
        """The tokens that may come next, with their chances if the path so far is right, as far
        as those reach `floor`."""
        drafted, copy = self._drafted(place), self._copy(place)
        others = 1.0
        if copy:
            slot, own = drafted.pop(copy.token, (None, 0.0))
            opinion = own if self._in_lattice(place) else None
            chance = self._calibrations.copy.chance(copy.matched, opinion)
            others = min(1.0, (1 - chance) / (1 - own))
            if chance >= floor:
                yield Step(chance, Place((*place.path, copy.token), slot, copy))
        for token, (slot, chance) in drafted.items():
            if chance * others >= floor:
                yield Step(chance * others, Place((*place.path, token), slot))

    def learn(self, place: Place, token: int) -> Place | None:
        """`token` followed `place`. Gives the next place, while anything is still forecast."""
        drafted, copy = self._drafted(place), self._copy(place)
        slot = drafted[token][0] if token in drafted else None
        if self._in_lattice(place):
            calibrations, deeper = self._calibrations, place.depth >= self._trained_depth
            probabilities = self._lattice.probabilities[place.depth, place.slot]
            (calibrations.deeper if deeper else calibrations.trained).learn(probabilities, slot)
        if copy:
            opinion = drafted.get(copy.token, (None, 0.0))[1] if self._in_lattice(place) else None
            self._calibrations.copy.learn(copy.matched, opinion, token == copy.token)
        copied = copy if copy and token == copy.token else None
        if place.depth == _DEEPEST_WATCHED or (slot is None and not copied):
            return None
        return Place((*place.path, token), slot, copied)

    def _in_lattice(self, place: Place) -> bool:
        return place.slot is not None and place.depth < len(self._chances)

    def _drafted(self, place: Place) -> dict[int, tuple[int | None, float]]:
        """Each candidate's slot and chance."""
        if not self._in_lattice(place):
            return {}
        chances = self._chances[place.depth, place.slot].tolist()
        return dict(zip(self._lattice.candidates[place.depth], enumerate(chances), strict=True))

    def _copy(self, place: Place) -> Copy | None:
        """A path that leaves one copy, or starts with none, may join another."""
        if place.copied:
            return self._copies.follow(place.copied, place.path)
        return self._copies.find(place.path)
