"""Where we keep things between runs, and the measurements that we keep there."""

import hashlib
import json
import logging
import os
import platform
import re
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import Any, TypeVar

import mlx.core as mx
from platformdirs import user_cache_path

from ..errors import DFlashError
from .files import read_json, write_whole

_log = logging.getLogger("dflash2_mlx")
_FORMAT = 1

Value = TypeVar("Value")


def cache_folder() -> Path:
    if named := os.environ.get("DFLASH2_CACHE_DIR"):
        return expanded(named)
    return user_cache_path("dflash2-mlx")


def expanded(path: str | Path) -> Path:
    """As `Path.expanduser`, which would raise for a user who does not exist."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def measurements_folder() -> Path:
    return cache_folder() / "measured"


def measurement_files() -> list[Path]:
    """Those of any machine and release, and no file that is not ours."""
    files = (p for p in measurements_folder().glob("*.json") if p.is_file() and not p.is_symlink())
    return [path for path in files if re.fullmatch(r"[a-z]+-[0-9a-f]{24}", path.stem)]


class Measurement:
    """One file of timings, or of choices made by timing, that hold for this chip and this MLX.

    A file that cannot be read, trusted or written costs only the measuring.
    """

    def __init__(self, kind: str, subject: str) -> None:
        """`subject` names all else that the result depends on."""
        self._header = {"format": _FORMAT, "kind": kind, "machine": _machine(), "subject": subject}
        # All of it is in the name, so that no other format or machine overwrites the file.
        self.path = measurements_folder() / f"{kind}-{_digest(self._header)[:24]}.json"

    def recall(self, parse: Callable[[Any], Value]) -> Value | None:
        """`parse` of what was stored. It may refuse that by raising."""
        try:
            stored = read_json(self.path)
            if stored != self._contents(stored["value"]):
                raise ValueError("it is damaged, or from another machine or release")
            return parse(stored["value"])
        except (DFlashError, OSError, LookupError, TypeError, ValueError, RecursionError) as error:
            _log.debug("Measuring anew, without %s: %s", self.path, error)
            return None

    def store(self, value: Any) -> None:
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            write_whole(self.path, json.dumps(self._contents(value)))
        except OSError as error:
            _log.debug("%s was not written: %s", self.path, error)

    def _contents(self, value: Any) -> dict[str, Any]:
        return self._header | {"sha256": _digest(value), "value": value}


def _machine() -> dict[str, str]:
    device = mx.device_info()
    return {
        "chip": str(device.get("device_name") or platform.machine()),
        "memory": str(device.get("memory_size", "")),  # tells most cuts of one chip apart
        "device": mx.default_device().type.name,
        "macos": platform.mac_ver()[0].partition(".")[0],  # each has its own Metal compiler
        "mlx": mx.__version__,  # type: ignore[attr-defined]
        "mlx-lm": version("mlx-lm"),
    }


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()
