"""What has been learned of a pair, from all its sequences."""

import weakref
from dataclasses import dataclass

import mlx.nn as nn

from ..drafter.model import Drafter
from ..errors import warn

# A right drafter accepts over 1.5 tokens a cycle even on sampled prose.
_CYCLES_TO_JUDGE = 32
_USELESS_BELOW = 1.1


@dataclass
class Record:
    cycles: int = 0
    tokens: int = 0
    warned: bool = False

    def count_cycle(self, tokens: int) -> None:
        """For a cycle that verified the drafter's proposal."""
        self.cycles += 1
        self.tokens += tokens
        length = self.tokens / self.cycles
        if self.cycles >= _CYCLES_TO_JUDGE and length < _USELESS_BELOW and not self.warned:
            self.warned = True
            warn(
                f"The acceptance length is {length:.2f} after {self.cycles} cycles, so this "
                "drafter was probably trained for another model. The text is right, but no "
                "faster. `dflash2 models` lists the known pairs."
            )


_records: dict[tuple[int, int], Record] = {}


def record_of(model: nn.Module, drafter: Drafter) -> Record:
    """Lives as long as both do, and keeps neither alive."""
    key = (id(model), id(drafter))
    if key not in _records:
        _records[key] = Record()
        for half in (model, drafter):
            weakref.finalize(half, _records.pop, key, None)
    return _records[key]
