"""What `serve` says when memory leaves it a small context."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import mlx.nn as nn

from ..engine.capacity import Capacity
from ..errors import DFlashError
from ..system.memory import installed_bytes, raised_working_set
from ..target.options import CacheOptions, check_cache

_SMALL_CONTEXT = 32_000  # a coding agent's first prompt alone can have 20,000 tokens
_WORTHWHILE_GAIN = 1.1


def advice(
    model: nn.Module,
    caching: CacheOptions,
    plan: Callable[..., Capacity],
    context: int,
    context_limit: int | None,
) -> Iterator[str]:
    """Lines that say how to get a longer context; none if it is long, or the model's own limit.

    `plan` is `Capacity.of` with the server's arguments. Each figure is its result after one change.
    """
    if context >= min(_SMALL_CONTEXT, context_limit or math.inf):
        return

    def gain(**change: Any) -> str | None:
        tokens = plan(**change).max_context
        return f"gives about {tokens:,} tokens" if tokens > _WORTHWHILE_GAIN * context else None

    yield f"Memory limits the context to {context:,} tokens. To raise it:"
    if (raised := raised_working_set()) and (gives := gain(working_set=raised)):
        yield (
            f"  - `sudo sysctl iogpu.wired_limit_mb={raised // 2**20}` {gives}, once you start the "
            f"server again. It leaves {(installed_bytes() - raised) / 2**30:g} GB for macOS and "
            "other programs, and lasts until the Mac restarts."
        )
    quantized = replace(caching, kv_bits=8)
    if caching.kv_bits is None and _can_use(model, quantized):
        gives = gain(cache_options=quantized) or "gains little until more memory is free"
        yield f"  - --kv-bits 8 {gives}. It costs speed, as MLX has no fused attention for it."
    if gives := gain(image_bytes=0):
        yield f"  - --max-image-pixels 0 {gives}. The server then takes no images."
    yield "  - A smaller model, or one in fewer bits, leaves more memory for the context."


def _can_use(model: nn.Module, caching: CacheOptions) -> bool:
    try:
        check_cache(model, caching)
    except DFlashError:
        return False
    return True
