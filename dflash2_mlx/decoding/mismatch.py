"""Noticing a drafter that has the right shape but was trained for another model."""

from ..errors import warn

# A right drafter's first token is accepted a third of the time, even on sampled prose.
_DRAFTS_TO_JUDGE = 24
_USELESS_BELOW = 0.1


class MismatchWatch:
    def __init__(self) -> None:
        self._drafts = self._right = 0
        self._has_warned = False

    def count(self, first_was_right: bool) -> None:
        """Counts one draft, and warns once if too few have been right."""
        self._drafts += 1
        self._right += first_was_right
        useless = self._drafts >= _DRAFTS_TO_JUDGE and self._right < _USELESS_BELOW * self._drafts
        if useless and not self._has_warned:
            self._has_warned = True
            warn(
                f"The acceptance length stays near 1: the drafter was right in {self._right} of "
                f"{self._drafts} cycles, so it was probably trained for another model. The text "
                "is right, but no faster. `dflash2 models` lists the known pairs."
            )
