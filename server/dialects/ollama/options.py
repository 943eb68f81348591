"""A request's `options` and `keep_alive`, in our terms."""

import math
import re
from typing import Annotated

from pydantic import Field

from ...ask import Object, Tuning
from ...errors import invalid
from ..fields import Refusals, Stop, Stops

_OTHER_FILTERS = "Leave it out, and sample with temperature, top_k, top_p or min_p."
REFUSED_OPTIONS: Refusals = {
    "mirostat": ([0], _OTHER_FILTERS),
    "typical_p": ([1], _OTHER_FILTERS),
    "tfs_z": ([1], _OTHER_FILTERS),
    "penalize_newline": ([True], "A line break is penalized like any token. Leave it out."),
}
_PENALTIES = ("repetition", "presence", "frequency")
_USUAL_REPEAT_LAST_N, _RANDOM_SEED = 64, -1

_SECONDS_IN = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_NUMBER = r"\d{1,20}(?:\.\d{1,20})?"
_TERM = f"({_NUMBER})({'|'.join(_SECONDS_IN)})"
_FOR_EVER = 100 * 365 * 24 * 3600  # seconds. Much later times are no dates


class Options(Tuning):
    """Others have no effect: they say how Ollama would load a model, as `num_ctx` does."""

    num_predict: int | None = Field(None, ge=-2, description="Below 0, what the context has left")
    stop: Stop | Stops | None = None
    repeat_penalty: float | None = Field(None, ge=0.01, le=100)
    repeat_last_n: Annotated[int, Field(ge=-1, le=2**31 - 1)] | None = Field(
        None, description="How far back the penalties look; 0 turns them off, and -1 is all"
    )

    @property
    def max_tokens(self) -> int | None:
        return max(self.num_predict, -1) if self.num_predict else None

    @property
    def stops(self) -> tuple[str, ...]:
        return (self.stop,) if isinstance(self.stop, str) else tuple(self.stop or ())

    def over(self, tuning: Tuning) -> Tuning:
        values = _given(tuning) | _given(self)
        if self.seed == _RANDOM_SEED:
            del values["seed"]
        if self.repeat_penalty is not None:
            values["repetition_penalty"] = self.repeat_penalty
            values.setdefault("repetition_context_size", _USUAL_REPEAT_LAST_N)
        if self.repeat_last_n == 0:
            values |= {"repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0}
        elif self.repeat_last_n is not None:
            values |= {f"{kind}_context_size": max(self.repeat_last_n, 0) for kind in _PENALTIES}
        return Tuning(**values)


def _given(tuning: Tuning) -> Object:
    return tuning.model_dump(include=set(Tuning.model_fields), exclude_none=True)


def keep_seconds(keep_alive: float | str | None) -> float | None:
    """From seconds, or from a duration as Go writes it. A negative one is for ever."""
    if keep_alive is None or keep_alive == "":
        return None
    seconds = _duration(keep_alive) if isinstance(keep_alive, str) else keep_alive
    return seconds if 0 <= seconds < _FOR_EVER else math.inf


def _duration(text: str) -> float:
    if re.fullmatch(f"-?{_NUMBER}", text):
        return float(text)
    if not re.fullmatch(f"-?(?:{_TERM}){{1,8}}", text):
        message = f'keep_alive is {text!r:.60}. Give seconds, a time like "1h30m", or -1 for ever.'
        raise invalid("keep_alive", message)
    seconds = sum(float(count) * _SECONDS_IN[unit] for count, unit in re.findall(_TERM, text))
    return -seconds if text.startswith("-") else seconds
