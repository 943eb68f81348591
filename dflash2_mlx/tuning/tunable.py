"""A loaded drafter as tuning sees it: its files, its target, and copies with another adapter."""

import copy
from collections.abc import Generator
from typing import TypeVar

from ..drafter.formats.adapter import Adapter, Factors, Maker
from ..drafter.formats.checkpoint import Checkpoint
from ..drafter.model import Drafter
from ..errors import DFlashError
from ..loaded import LoadedModel
from ..loading.pairing import drafter_alone
from ..loading.tuned import Pair
from ..proposers.dflash import DFlashProposer
from .examples import Recorder
from .student import TUNED

Result = TypeVar("Result")
# Work that yields after each short step, so that its caller can do something else in between.
Steps = Generator[None, None, Result]

_KINDS = "DFlash 1, DFlash 2 or DSpark; `dflash2 models` lists them"


class Tunable:
    def __init__(self, model: LoadedModel) -> None:
        """Refuses a model whose drafter cannot be tuned."""
        drafter, proposer = model.decoder.drafter, model.decoder.proposer
        if drafter is None:
            raise DFlashError(
                f"There is no drafter to tune. Name one with --draft-model: {_KINDS}."
            )
        if not (isinstance(drafter, Drafter) and isinstance(proposer, DFlashProposer)):
            raise DFlashError(
                f"{drafter.origin} is an {drafter.config.kind} head, which cannot be tuned. "
                f"Name another drafter with --draft-model: {_KINDS}."
            )
        self.drafter, self.proposer, self.recorder = drafter, proposer, Recorder(proposer)
        self._source = drafter_alone(drafter.origin)
        self.pair = Pair.of(self._source, model.files, model.config.adapter_path)

    @property
    def factors(self) -> Factors | None:
        """Those that the drafter has now."""
        return self.drafter.tuning.factors if self.drafter.tuning else None

    def adapter(self, factors: Factors, made_by: Maker, gain: float = 1.0) -> Adapter:
        return Adapter(factors, *self.pair, made_by, gain)

    def with_adapter(self, adapter: Adapter | None) -> Steps[Drafter]:
        """The drafter as a start would load it with that adapter, or with none."""
        if adapter is self.drafter.tuning:
            return copy.copy(self.drafter)
        # From the files, which may be more exact than what is in memory.
        checkpoint = Checkpoint(self._source.with_adapter(adapter))
        paths = {path for path, _ in self.drafter.named_modules() if path.endswith(TUNED)}
        return (
            yield from checkpoint.reloading(self.drafter, sorted(paths.union(self.factors or ())))
        )

    def swap_in(self, other: Drafter) -> None:
        """Gives the drafter these weights. Live sequences and saved points go on as they are."""
        dict.update(self.drafter, other)
        self.drafter.tuning = other.tuning


def finished(steps: Steps[Result]) -> Result:
    while True:
        try:
            next(steps)
        except StopIteration as end:
            return end.value
