"""A drafter's files, on this machine or on the hub. Only what is asked for is downloaded."""

import copy
import re
from functools import cached_property
from pathlib import Path
from typing import Any, cast

import mlx.core as mx

from ...errors import DFlashError
from ...system.digest import files_mark
from ...system.files import check_safetensors, read_json, shard_names
from ...system.hub import Repository
from ..config import Config, DrafterConfig, MtpConfig
from . import mtp_files as mtp
from .adapter import Adapter
from .block_config import parse_block_drafter
from .block_dialects import flatten, is_block_drafter
from .gguf_file import GgufFile
from .keys import Keys, check_format
from .mtp_config import SIDECAR_TYPE, as_sidecar, describes_head, parse_head
from .nvfp4 import from_modelopt
from .tensors import TensorFiles
from .torch_file import MASK_FILE, read_mask_embedding

# The widest that is not wasted on a drafter held in 4 or 8 bits comes first.
_GGUF_PREFERENCE = ("Q8_0", "BF16", "F16", "F32", "Q6", "Q5", "Q4")
_INDEX = "model.safetensors.index.json"


class DrafterSource:
    """A drafter in a folder, in a file or on the hub.

    Opening one reads its config: a few kilobytes, or the whole file if it is a GGUF.
    """

    adapter: Adapter | None = None
    _mask_path: Path | None = None

    def __init__(self, name: str | Path | Repository, target_config: Keys | None = None) -> None:
        """`target_config` serves an MTP head that lies in a folder with no config of its own."""
        self.repository = repository = name if isinstance(name, Repository) else Repository(name)
        path = None if repository.gguf else repository.find("config.json")
        gguf = None if path else repository.gguf or _best_gguf(repository.names(".gguf"))
        self.config_path = path or repository.file(gguf or "config.json")
        self._gguf = GgufFile(self.config_path) if gguf else None
        if self._gguf:
            self.raw_config: Keys = self._gguf.config()
        elif target_config and not path and mtp.own_file(repository, {}):
            self.raw_config = target_config
        else:
            self.raw_config = read_json(self.config_path)
        self.config: Config = parse_config(self.raw_config, self.config_path)
        # An MTP head may lie among its model's files, and then the config is the model's.
        self._model_config: Keys | None = None
        if isinstance(self.config, MtpConfig) and self.raw_config["model_type"] != SIDECAR_TYPE:
            self._model_config = raw = self.raw_config
            self.raw_config = as_sidecar(raw) | mtp.runtime_keys(repository, raw)
            self.config = parse_config(self.raw_config, self.config_path)
        # Before the weights are fetched, so that a drafter that is whole on disk has it.
        if isinstance(self.config, DrafterConfig) and not (gguf or self.config.has_mask_embedding):
            self._mask_path = repository.find(MASK_FILE)
        if self._mask_path:
            self.raw_config |= {"has_mask_embedding": True}
            self.config = parse_config(self.raw_config, self.config_path)

    @cached_property
    def weight_paths(self) -> list[Path]:
        if self._gguf:
            return [self.config_path]
        paths = [self.repository.file(name) for name in self._weight_names()]
        for path in paths:
            check_safetensors(path)
        return paths

    @property
    def file_bytes(self) -> int:
        return sum(path.stat().st_size for path in self.weight_paths)

    @cached_property
    def mark(self) -> str:
        return files_mark(self.weight_paths)

    def with_adapter(self, adapter: Adapter | None) -> "DrafterSource":
        """The same files, to be loaded with these changes. Refuses another drafter's."""
        if adapter and adapter.drafter.mark != self.mark:
            raise DFlashError(
                f"The adapter was made for other weights than {self.repository.name} has now. "
                "Tune the drafter again."
            )
        other = copy.copy(self)
        other.adapter = adapter
        return other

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
        if self._mask_path and isinstance(self.config, DrafterConfig):
            arrays["mask_embedding"] = read_mask_embedding(self._mask_path, self.config)
        where = self.weight_paths[0]
        where = where if len(self.weight_paths) == 1 else where.parent
        files = from_modelopt(TensorFiles(where, arrays, arrays.pop))
        if isinstance(self.config, MtpConfig):
            files = mtp.head_tensors(files, is_sidecar=self._model_config is None)
            if not files.outlines:
                raise mtp.no_head_in(self.repository)
        return files

    def _weight_names(self) -> list[str]:
        if self._model_config and (names := self._names_with_head(self._model_config)):
            return names
        # Before the index, because converters leave stale ones behind.
        if self.repository.find("model.safetensors"):
            return ["model.safetensors"]
        if index := self.repository.find(_INDEX):
            return sorted(set(_weight_map(index).values()))
        return shard_names(self.repository.names(".safetensors")) or ["model.safetensors"]

    def _names_with_head(self, model_config: Keys) -> list[str]:
        """The few of a model's files that hold its head, or none if only their headers can tell."""
        if name := mtp.own_file(self.repository, model_config):
            return [name]
        if not (index := self.repository.find(_INDEX)):
            return []
        names = {file for tensor, file in _weight_map(index).items() if mtp.is_head_tensor(tensor)}
        if not names:
            raise mtp.no_head_in(self.repository)
        return sorted(names)


def drafter_on_disk(
    repository: Repository, target_config: Keys | None = None
) -> DrafterSource | None:
    """The drafter, if all that it needs is on disk."""

    def whole(upload: Repository) -> DrafterSource:
        source = DrafterSource(upload, target_config)
        source.tensors()
        return source

    return repository.open_on_disk(whole)


def open_drafter(repository: Repository, target_config: Keys | None = None) -> DrafterSource:
    """The drafter on disk if it is whole there, and else the hub's."""
    return drafter_on_disk(repository, target_config) or DrafterSource(repository, target_config)


def _weight_map(index: Path) -> dict[str, str]:
    weight_map: Any = read_json(index).get("weight_map")
    names = list(weight_map.values()) if isinstance(weight_map, dict) else []
    if not names or not all(
        isinstance(n, str) and re.fullmatch(r"[\w. +-]{1,200}", n) for n in names
    ):
        raise DFlashError(f"{index}: weight_map must name files beside it. Download it again.")
    return weight_map


def _load_lazily(path: Path) -> dict[str, mx.array]:
    try:
        return cast(dict[str, mx.array], mx.load(str(path), format="safetensors"))
    except (RuntimeError, ValueError) as error:
        raise DFlashError(f"MLX cannot read {path} ({error}). Use a bfloat16 drafter.") from None


def _best_gguf(names: list[str]) -> str | None:
    preferred = (name for kind in _GGUF_PREFERENCE for name in names if kind in name.upper())
    return next(preferred, names[0] if names else None)


def parse_config(raw: Keys, path: Path) -> Config:
    try:
        check_format(raw)
        if describes_head(raw) and not is_block_drafter(raw):
            return parse_head(raw)
        return parse_block_drafter(flatten(raw))
    except DFlashError as error:
        raise DFlashError(f"{path}: {error}") from None
