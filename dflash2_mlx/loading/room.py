"""Whether a drafter leaves a long context its room on this Mac, told from the configs alone."""

import sys
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from ..drafter.config import Config
from ..drafter.formats.checkpoint import Bits, drafter_bytes
from ..errors import DFlashError
from ..system.memory import recommended_bytes, weight_bytes
from ..target.options import CacheOptions, check_cache
from ..target.size import CacheSize, Window, cache_size, pass_size
from .target_files import TargetFiles

AGENT_CONTEXT = 32_768
# A chunk's attention scores grow with the context: at Qwen3.8's shapes, those of 2,048 rows outgrow
# the KV. So chunks shrink, as far as this. Every chunk reads all the weights, however few its rows.
SHRUNK_CHUNK = 256
# A live conversation's two, and those of the points that its prompt names.
_STATES_PER_CONVERSATION = 4


@dataclass
class Room:
    """What a Mac has left beside a model and `AGENT_CONTEXT` tokens of one conversation."""

    files: TargetFiles
    draft_bits: Bits
    cache_options: CacheOptions

    def lack(self, config: Config) -> int:
        """The bytes that would be missing with such a drafter; 0 if it fits."""
        if (free := self._free) is None:
            return 0
        size = with_drafter(CacheSize(0, 0), config, mx.bfloat16)
        context = conversation_bytes(size, AGENT_CONTEXT)
        return max(drafter_bytes(config, self.draft_bits) + context - free, 0)

    @cached_property
    def _free(self) -> int | None:
        limit = recommended_bytes()
        if limit is None or (model := self.files.empty_model()) is None:
            return None
        try:
            check_cache(model, self.cache_options)
        except DFlashError:
            return None  # the caller refuses these options, by the names that the user knows
        _pack_as_stated(model, self.files.config.get("quantization"))
        context = conversation_bytes(cache_size(model, self.cache_options), AGENT_CONTEXT)
        chunk = pass_size(model, self.cache_options).bytes_for(SHRUNK_CHUNK, AGENT_CONTEXT)
        return limit - weight_bytes(model) - context - chunk


def with_drafter(size: CacheSize, config: Config, dtype: mx.Dtype) -> CacheSize:
    """A target's caches, and those of a drafter that computes in `dtype`."""
    row = 2 * config.num_key_value_heads * config.head_dim * dtype.size
    # Each saved point copies all of a drafter's rows, so full attention is an endless window here.
    windows = [Window(row, rows or sys.maxsize) for rows in config.windows]
    return size._replace(windows=(*size.windows, *windows))


def conversation_bytes(size: CacheSize, tokens: int, least_kv: int = 0) -> int:
    """The memory of one live conversation, whose KV takes `least_kv` bytes at least."""
    states = _STATES_PER_CONVERSATION * size.state_bytes(tokens)
    return max(tokens * size.per_token, least_kv) + states


def _pack_as_stated(model: nn.Module, quantization: Any) -> None:
    """Gives an empty model's arrays the sizes that its checkpoint's have. Nothing is evaluated."""

    def packing_of(path: str, module: nn.Module) -> dict[str, Any] | bool:
        own = quantization.get(path, quantization)
        match own if isinstance(own, dict) or own is False else quantization:
            case {"bits": 2 | 3 | 4 | 5 | 6 | 8 as bits, "group_size": int(group)}:
                group = group if group in (32, 64, 128) else 64  # nvfp4's costs the same
                return _divides(module, group) and {"bits": bits, "group_size": group}
        return False

    if isinstance(quantization, dict):
        nn.quantize(model, class_predicate=packing_of)
    model.set_dtype(mx.bfloat16)


def _divides(module: nn.Module, group_size: int) -> bool:
    return hasattr(module, "to_quantized") and module.weight.shape[-1] % group_size == 0
