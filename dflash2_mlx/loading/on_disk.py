"""The models that load without a download: those in the hub's cache, and LM Studio's.

Nothing here asks the hub or makes an MLX array, so any thread may call it.
"""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from ..drafter.formats.block_dialects import is_block_drafter
from ..errors import DFlashError
from ..system.files import folder_bytes, read_json
from ..system.hub import ID_PREFIX, cached_names, is_hub_id
from ..system.lm_studio import lm_studio_names
from .target_files import TargetFiles, is_supported

_WRITES_TEXT = re.compile(r"(CausalLM|ConditionalGeneration|LMHeadModel)\b")
# These often have the config of the language model that they were made from.
_SCORES_TEXT = re.compile(r"embed|rerank", re.IGNORECASE)


@dataclass(frozen=True)
class OnDisk:
    name: str  # owner/name
    folder: Path
    store: Literal["hub cache", "LM Studio"]
    size: int  # in bytes
    modified: float  # in seconds since 1970
    config: dict[str, Any]  # config.json as it is

    @property
    def location(self) -> str:
        """What to give as `--model`. Unlike the name, it cannot mean a folder."""
        return ID_PREFIX + self.name

    @property
    def model_type(self) -> str:
        return str(self.config["model_type"])

    @property
    def bits(self) -> int | None:
        return bits_of(self.config)


def bits_of(config: dict[str, Any]) -> int | None:
    """Those of most of a model's weights, if it is quantized."""
    match config:
        case {"quantization": {"bits": int(bits)}}:
            return bits
    return None


def models_on_disk() -> list[OnDisk]:
    """Those that are whole and that mlx-lm can generate text with, by name."""
    names = sorted(filter(is_hub_id, _names()), key=str.lower)
    return [model for model in map(_open, names) if model]


def model_on_disk(name: str) -> OnDisk | None:
    """The one of `models_on_disk` with exactly this name, which may be any text."""
    # The listing decides, as a Mac's file system would also answer to another spelling.
    return _open(name) if is_hub_id(name) and name in _names() else None


def _names() -> set[str]:
    return cached_names() | lm_studio_names()


def _open(name: str) -> OnDisk | None:
    try:
        repository = TargetFiles(ID_PREFIX + name, downloads=False).repository
        path = repository.file("config.json")
        config, folder = read_json(path), path.parent
        if not _generates_text(name, folder, config):
            return None
        store: Literal["hub cache", "LM Studio"] = "LM Studio" if repository.folder else "hub cache"
        return OnDisk(name, folder, store, folder_bytes(folder), path.stat().st_mtime, config)
    except (DFlashError, OSError):
        return None


def _generates_text(name: str, folder: Path, config: dict[str, Any]) -> bool:
    if _SCORES_TEXT.search(name.partition("/")[2]) or (folder / "modules.json").exists():
        return False  # that file is sentence-transformers'
    if is_block_drafter(config) or "model_file" in config:  # the latter needs its own code run
        return False
    architectures = config.get("architectures")
    if architectures and not _WRITES_TEXT.search(str(architectures)):
        return False
    return is_supported(str(config.get("model_type")))
