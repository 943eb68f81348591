"""A drafter's files, on this machine or on the hub. Only what is asked for is downloaded."""

import re
from functools import cached_property
from pathlib import Path
from typing import cast

import mlx.core as mx

from ..errors import DFlashError
from ..system.files import check_safetensors, read_json, shard_names
from ..system.hub import Repository
from .config import DrafterConfig, parse_config
from .dialects import Keys
from .gguf_file import GgufFile
from .tensors import TensorFiles

# The widest that is not wasted on a drafter held in 4 or 8 bits comes first.
_GGUF_PREFERENCE = ("Q8_0", "BF16", "F16", "F32", "Q6", "Q5", "Q4")


class DrafterSource:
    """A drafter in a folder, in a file or on the hub.

    Opening one reads its config: a few kilobytes, or the whole file if it is a GGUF.
    """

    def __init__(self, name: str | Path, revision: str | None = None) -> None:
        self.repository = repository = Repository(name, revision)
        path = None if repository.gguf else repository.find("config.json")
        gguf = None if path else repository.gguf or _best_gguf(repository.names(".gguf"))
        self.config_path = path or repository.file(gguf or "config.json")
        self._gguf = GgufFile(self.config_path) if gguf else None
        self.raw_config: Keys = self._gguf.config() if self._gguf else read_json(self.config_path)
        self.config: DrafterConfig = parse_config(self.raw_config, self.config_path)

    @cached_property
    def weight_paths(self) -> list[Path]:
        if self._gguf:
            return [self.config_path]
        paths = [self.repository.file(name) for name in self._weight_names()]
        for path in paths:
            check_safetensors(path)
        return paths

    def tensors(self) -> TensorFiles:
        if self._gguf:
            return self._gguf.tensors()
        arrays: dict[str, mx.array] = {}
        for path in self.weight_paths:
            shard = _load_lazily(path)
            if repeated := arrays.keys() & shard.keys():
                raise DFlashError(
                    f"{path}: tensor {min(repeated)} is in another file of that folder too. "
                    "Keep one drafter in a folder."
                )
            arrays |= shard
        where = self.weight_paths[0]
        where = where if len(self.weight_paths) == 1 else where.parent
        return TensorFiles(where, arrays, arrays.pop)

    def _weight_names(self) -> list[str]:
        # Before the index, because converters leave stale ones behind.
        if self.repository.find("model.safetensors"):
            return ["model.safetensors"]
        if index := self.repository.find("model.safetensors.index.json"):
            return _indexed_names(index)
        return shard_names(self.repository.names(".safetensors")) or ["model.safetensors"]


def _indexed_names(index: Path) -> list[str]:
    weight_map = read_json(index).get("weight_map")
    names = list(weight_map.values()) if isinstance(weight_map, dict) else []
    if not names or not all(
        isinstance(n, str) and re.fullmatch(r"[\w. +-]{1,200}", n) for n in names
    ):
        raise DFlashError(f"{index}: weight_map must name files beside it. Download it again.")
    return sorted(set(names))


def _load_lazily(path: Path) -> dict[str, mx.array]:
    try:
        return cast(dict[str, mx.array], mx.load(str(path), format="safetensors"))
    except (RuntimeError, ValueError) as error:
        raise DFlashError(f"MLX cannot read {path} ({error}). Use a bfloat16 drafter.") from None


def _best_gguf(names: list[str]) -> str | None:
    preferred = (name for kind in _GGUF_PREFERENCE for name in names if kind in name.upper())
    return next(preferred, names[0] if names else None)
