"""What a caller may ask of the caches: mlx-lm's options, a `prompt_cache`, or the file of one."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.cache import (
    ArraysCache,
    KVCache,
    QuantizedKVCache,
    RotatingKVCache,
    load_prompt_cache,
    make_prompt_cache,
)

from ..checks import whole_number
from ..errors import BadValue, DFlashError
from ..system.files import check_safetensors
from .parts import model_name
from .share import alone
from .stage import whole_of

# mlx-lm's rotating cache pins this many rows.
_PINNED_ROWS = 4


@dataclass(frozen=True)
class CacheOptions:
    max_kv_size: int | None = None
    kv_bits: int | None = None
    kv_group_size: int = 64
    quantized_kv_start: int = 5000

    def __post_init__(self) -> None:
        if self.max_kv_size is not None:
            whole_number("max_kv_size", self.max_kv_size, _PINNED_ROWS + 1)
        if self.kv_bits not in (None, 2, 3, 4, 5, 6, 8):
            raise BadValue("kv_bits", f"must be 2, 3, 4, 5, 6 or 8, not {self.kv_bits!r}.")
        if self.kv_group_size not in (32, 64, 128):
            raise BadValue("kv_group_size", f"must be 32, 64 or 128, not {self.kv_group_size!r}.")
        whole_number("quantized_kv_start", self.quantized_kv_start, 0)


@dataclass(frozen=True)
class CacheFile:
    """What `mlx_lm.cache_prompt` writes."""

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


def check_cache(model: nn.Module, options: CacheOptions, given: Any = None) -> None:
    """Refuses options, or a cache, that this model cannot use.

    `given` is a caller's `prompt_cache`. No weight is read, so the model may be lazy.
    """
    model = whole_of(alone(model))
    if options.max_kv_size is not None and hasattr(model, "make_cache"):
        raise BadValue(
            "max_kv_size", f"cannot be honoured: {model_name(model)} makes its own cache. Drop it."
        )
    fresh = make_prompt_cache(model, options.max_kv_size)
    if given is not None:
        _check_given(given, fresh, options)
    if options.kv_bits is not None:
        _check_quantizable(model, fresh, fresh if given is None else given, options)


def _check_given(given: Any, fresh: list, options: CacheOptions) -> None:
    def outline(entries: list) -> list[tuple[bool, bool]]:
        return [(hasattr(entry, "state"), isinstance(entry, ArraysCache)) for entry in entries]

    if not isinstance(given, list) or outline(given) != outline(fresh):
        raise DFlashError(
            f"prompt_cache must be a list of {len(fresh)} caches, from `make_prompt_cache(model)` "
            "for this model. The drafter needs no entries in it."
        )
    size = options.max_kv_size
    if size is not None and any(getattr(entry, "max_size", None) != size for entry in given):
        raise BadValue(
            "max_kv_size",
            f"is {size}, but prompt_cache was made otherwise. "
            "Give the size to `make_prompt_cache` instead.",
        )


def _check_quantizable(model: Any, fresh: list, entries: list, options: CacheOptions) -> None:
    if any(isinstance(entry, RotatingKVCache) for entry in entries):
        raise BadValue(
            "kv_bits",
            "cannot be honoured: mlx-lm cannot quantize the rotating caches of sliding "
            "layers or of a bounded size. Drop it.",
        )
    if not any(isinstance(entry, KVCache | QuantizedKVCache) for entry in entries):
        raise BadValue("kv_bits", f"cannot be honoured: {model_name(model)} has no plain KV cache.")
    wanted = (options.kv_bits, options.kv_group_size)
    for entry in entries:
        if isinstance(entry, QuantizedKVCache) and (entry.bits, entry.group_size) != wanted:
            raise BadValue(
                "kv_bits",
                f"and its group size are {wanted}, but the prompt cache is already "
                f"quantized with {(entry.bits, entry.group_size)}. Use those, or drop both.",
            )
    model(mx.array([[0]]), cache=fresh)  # never evaluated; it gives the caches their shapes
    for entry in fresh:
        if isinstance(entry, KVCache) and (width := entry.state[0].shape[-1]) % wanted[1]:
            raise BadValue(
                "kv_group_size",
                f"{wanted[1]} does not divide the model's head size, {width}. "
                "Choose one that does, or do not quantize.",
            )
