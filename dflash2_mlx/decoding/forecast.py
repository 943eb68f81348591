"""What may follow the anchor, on the host: the lattice, a copy, and the chance of each step."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from .calibration import CopyCalibration, LatticeCalibration
from .copying import Copy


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

    depth: int = 0
    slot: int | None = 0  # its last token among the lattice's candidates; None once it has left
    copying: bool = True  # whether it has followed the copy all the way


class Step(NamedTuple):
    chance: float
    token: int
    place: Place


class Forecast:
    def __init__(
        self,
        calibrations: Calibrations,
        copy: Copy,
        lattice: HostLattice | None = None,
        trained_depth: int = 0,
    ) -> None:
        self._calibrations, self._copy, self._trained_depth = calibrations, copy, trained_depth
        self._lattice = lattice or HostLattice([], np.zeros((0, 1, 1)))
        probabilities = self._lattice.probabilities
        self._chances = np.concatenate(
            [
                calibrations.trained.chances(probabilities[:trained_depth]),
                calibrations.deeper.chances(probabilities[trained_depth:]),
            ]
        )

    def steps(self, place: Place) -> Iterator[Step]:
        """The tokens that may come next, with their chances if the path so far is right."""
        drafted, copied, depth = self._drafted(place), self._copied(place), place.depth + 1
        others = 1.0
        if copied is not None:
            slot, own = drafted.pop(copied, (None, 0.0))
            opinion = own if self._in_lattice(place) else None
            chance = self._calibrations.copy.chance(self._copy.matched + place.depth, opinion)
            others = min(1.0, (1 - chance) / (1 - own))
            yield Step(chance, copied, Place(depth, slot, True))
        for token, (slot, chance) in drafted.items():
            yield Step(chance * others, token, Place(depth, slot, False))

    def learn(self, place: Place, token: int) -> Place | None:
        """`token` followed `place`. Gives the next place, while anything is still forecast."""
        drafted, copied = self._drafted(place), self._copied(place)
        slot = drafted[token][0] if token in drafted else None
        if self._in_lattice(place):
            calibrations, deeper = self._calibrations, place.depth >= self._trained_depth
            probabilities = self._lattice.probabilities[place.depth, place.slot]
            (calibrations.deeper if deeper else calibrations.trained).learn(probabilities, slot)
        if copied is not None:
            opinion = drafted.get(copied, (None, 0.0))[1] if self._in_lattice(place) else None
            self._calibrations.copy.learn(
                self._copy.matched + place.depth, opinion, token == copied
            )
        if slot is None and token != copied:
            return None
        return Place(place.depth + 1, slot, token == copied)

    def _in_lattice(self, place: Place) -> bool:
        return place.slot is not None and place.depth < len(self._chances)

    def _drafted(self, place: Place) -> dict[int, tuple[int | None, float]]:
        """Each candidate's slot and chance."""
        if not self._in_lattice(place):
            return {}
        chances = self._chances[place.depth, place.slot].tolist()
        return dict(zip(self._lattice.candidates[place.depth], enumerate(chances), strict=True))

    def _copied(self, place: Place) -> int | None:
        following = place.copying and place.depth < len(self._copy.tokens)
        return self._copy.tokens[place.depth] if following else None
