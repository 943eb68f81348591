"""The reading of a config's keys that all kinds of drafter share."""

from collections.abc import Mapping
from typing import Any

from ...checks import flag, whole_number
from ...errors import DFlashError

Keys = dict[str, Any]

# Raised only for a change that older releases would misread; see docs/formats.md.
FORMAT_KEY, FORMAT_VERSION = "dflash2_mlx_format", 1
MAX_SIZE = 2**21


def check_format(raw: Keys) -> None:
    if (version := raw.get(FORMAT_KEY, FORMAT_VERSION)) != FORMAT_VERSION:
        raise DFlashError(f"{FORMAT_KEY} is {version!r:.20}, from a later release. Upgrade.")


def size(keys: Keys, key: str, low: int = 1, high: int = MAX_SIZE) -> int:
    if key not in keys:
        raise DFlashError(f"{key} is missing. Download the file again.")
    return whole_number(key, keys[key], low, high)


def switch(keys: Keys, key: str, default: bool = False) -> bool:
    return flag(key, keys.get(key, default))


def section(raw: Keys, name: str) -> Keys:
    found = raw.get(name)
    if not isinstance(found, dict | None):
        raise DFlashError(f"{name} must be a JSON object.")
    return found or {}


def merged(*sections: Keys) -> Keys:
    """Later sections win. A null counts as absent."""
    return {key: value for each in sections for key, value in each.items() if value is not None}


def refuse_other_values(keys: Keys, implemented: Mapping[str, tuple[Any, ...]]) -> None:
    """`implemented` has keys that change the computation, with the values that we compute."""
    for key, value in keys.items():
        if key in implemented and value not in implemented[key]:
            raise DFlashError(
                f"{key} is {value!r:.40}, which changes the computation in a way that is not "
                "implemented. Use another drafter; `dflash2 models` lists them."
            )
