"""What has been learned of a pair, from all its sequences. It lasts as long as the process."""

import weakref
from collections import defaultdict
from dataclasses import dataclass, field

import mlx.nn as nn

from ..drafter.model import Drafter
from ..errors import warn
from .costs import Costs
from .forecast import Calibrations
from .policy import DeepDrafting, DraftingValue

# A right drafter's first token is accepted a third of the time, even on sampled prose.
_DRAFTS_TO_JUDGE = 24
_USELESS_BELOW = 0.1
_SHORT_CONTEXT = 2048


@dataclass
class Experience:
    """With one kind of sampling, which changes both the odds and the cost of a row."""

    calibrations: Calibrations = field(default_factory=Calibrations.fresh)
    drafting_value: DraftingValue = field(default_factory=DraftingValue)
    deep_drafting: DeepDrafting = field(default_factory=DeepDrafting)
    _costs: dict[int, Costs] = field(default_factory=lambda: defaultdict(Costs))

    def costs_at(self, context: int) -> Costs:
        """Measured anew at each doubling of the context."""
        return self._costs[(context // _SHORT_CONTEXT).bit_length()]


@dataclass
class Record:
    experience: dict[str, Experience] = field(default_factory=lambda: defaultdict(Experience))
    _drafts: int = 0
    _right: int = 0
    _warned: bool = False

    def count_draft(self, first_was_right: bool) -> None:
        self._drafts += 1
        self._right += first_was_right
        useless = self._drafts >= _DRAFTS_TO_JUDGE and self._right < _USELESS_BELOW * self._drafts
        if useless and not self._warned:
            self._warned = True
            warn(
                f"The acceptance length stays near 1: the drafter was right in {self._right} of "
                f"{self._drafts} cycles, so it was probably trained for another model. The text "
                "is right, but no faster. `dflash2 models` lists the known pairs."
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
