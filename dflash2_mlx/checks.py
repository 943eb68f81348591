"""Checks of one value, for options and for config keys alike."""

import math
from numbers import Integral, Real
from typing import Any

from .errors import BadValue, DFlashError

MAX_BLOCK_SIZE = 256


def whole_number(
    name: str, value: Any, low: float = 1, high: float = math.inf, besides: str = ""
) -> int:
    """`besides` describes a special value that the caller has let pass."""
    if isinstance(value, bool) or not isinstance(value, Integral) or not low <= int(value) <= high:
        allowed = f"a whole number{_range(low, high)}" + (f", or {besides}" if besides else "")
        raise BadValue(name, f"must be {allowed}, not {value!r:.60}.")
    return int(value)


def number(name: str, value: Any, low: float = -math.inf, high: float = math.inf) -> float:
    # 1e38 keeps the value finite in float32; NaN fails the comparison.
    is_number = isinstance(value, Real) and not isinstance(value, bool)
    if not is_number or not abs(value) < 1e38:
        raise BadValue(name, f"must be a finite number, not {value!r:.60}.")
    if not low <= float(value) <= high:
        raise BadValue(name, f"must be a number{_range(low, high)}, not {value!r}.")
    return float(value)


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise BadValue(name, f"must be true or false, not {value!r:.60}.")
    return value


def check_utf8(name: str, text: str) -> None:
    """Refuses text that came from bytes that are not UTF-8.

    Python hands on undecodable bytes as lone surrogates, which tokenizers crash on.
    """
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise DFlashError(
            f"{name} is not UTF-8 text, at character {error.start}. Convert it, with iconv say."
        ) from None


def _range(low: float, high: float) -> str:
    if high < math.inf:
        return f" from {low} to {high}"
    return f" of at least {low}" if low > -math.inf else ""
