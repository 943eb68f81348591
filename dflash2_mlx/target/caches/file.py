"""The files that `mlx_lm.cache_prompt` writes."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mlx_lm.models.cache import load_prompt_cache

from ...errors import DFlashError
from ...system.files import check_safetensors


@dataclass(frozen=True)
class CacheFile:
    model: str
    entries: list[Any]
    length: int
    tokenizer_config: dict[str, Any]


def read_cache_file(path: Path) -> CacheFile:
    check_safetensors(path)
    try:
        entries, metadata = load_prompt_cache(str(path), return_metadata=True)
        # Only this key: a file must not be able to switch on `trust_remote_code`.
        end_token = json.loads(metadata["tokenizer_config"]).get("eos_token")
        return CacheFile(
            model=metadata["model"],
            entries=entries,
            length=max(getattr(entry, "offset", 0) for entry in entries),
            tokenizer_config={"eos_token": end_token} if end_token else {},
        )
    except Exception as error:  # mlx-lm unpacks the file without checking it
        raise DFlashError(
            f"{path} is not a prompt cache ({type(error).__name__}: {error}). "
            "Make one with mlx_lm.cache_prompt."
        ) from error
