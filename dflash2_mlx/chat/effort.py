"""How hard to reason, from a client's words to a template's variables."""

from dataclasses import dataclass
from typing import Any

from ..checks import flag
from ..config import EFFORTS
from ..errors import DFlashError
from .traits import MARK, QUESTION, Probe

_SWITCHES = ("enable_thinking", "thinking")
# A template that writes out any level it is given does not tell which ones its model knows.
# These are gpt-oss's and Muse Glimmer's.
_USUAL_LEVELS = {
    "reasoning_effort": ("low", "medium", "high"),
    "reasoning_strength": ("low", "medium", "high", "xhigh"),
}
EFFORT_VARIABLES = (*_SWITCHES, *_USUAL_LEVELS)


@dataclass(frozen=True)
class EffortControls:
    switch: str | None  # the variable that turns reasoning on and off
    dial: str | None  # the variable that takes one of `levels`
    levels: tuple[str, ...]

    @classmethod
    def of(cls, probe: Probe) -> "EffortControls":
        def text(**variables: Any) -> str:
            return probe([QUESTION], **variables)

        switches = (name for name in _SWITCHES if text(**{name: True}) != text(**{name: False}))
        switch = next(switches, None)
        on = {switch: True} if switch else {}
        for dial, usual in _USUAL_LEVELS.items():
            texts = {level: text(**on, **{dial: level}) for level in EFFORTS}
            if len(set(texts.values()) - {""}) > 1:
                echoes = MARK in text(**on, **{dial: MARK})
                return cls(switch, dial, usual if echoes else tuple(filter(texts.get, EFFORTS)))
        return cls(switch, None, ())

    @property
    def distinct(self) -> list[str]:
        """The efforts that give different prompts, lowest first."""
        levels = [level for level in self.levels if level != "none"]
        if self.switch:
            return ["none", *(levels or ["medium"])]
        return list(self.levels)

    def variables(self, *layers: dict[str, Any]) -> dict[str, Any]:
        """Merges `layers`, of which later ones win, and puts the effort in the template's terms."""
        merged: dict[str, Any] = {}
        thinks = effort = None
        for layer in layers:
            given = {name: value for name, value in layer.items() if value is not None}
            for name in filter(given.__contains__, _USUAL_LEVELS):
                asked = self._checked(name, given.pop(name))
                thinks, effort = (False, effort) if asked == "none" else (True, asked)
            for name in filter(given.__contains__, _SWITCHES):
                thinks = flag(name, given.pop(name))
            merged |= given
        if self.switch and thinks is not None:
            merged[self.switch] = thinks
        elif thinks is False:
            effort = "none"
        if self.dial and effort:
            merged[self.dial] = self._nearest(effort)
        return merged

    def _nearest(self, effort: str) -> str:
        """The template's level that is nearest to `effort`; of two equally near, the higher."""
        rank = EFFORTS.index
        return min(reversed(self.levels), key=lambda level: abs(rank(level) - rank(effort)))

    @staticmethod
    def _checked(name: str, effort: Any) -> str:
        if effort not in EFFORTS:
            raise DFlashError(f"{name} must be one of {', '.join(EFFORTS)}, not {effort!r:.60}.")
        return effort
