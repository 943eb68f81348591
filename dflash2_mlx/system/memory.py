"""Staying within the working set that macOS recommends."""

import ctypes
import gc
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten

from ..errors import warn

# The rest is for the KV cache and the activations.
_SHARE_FOR_WEIGHTS = 0.9
# What a raised limit leaves to macOS and other programs: a share of memory, but no less than this.
_SHARE_FOR_SYSTEM, _LEAST_FOR_SYSTEM = 1 / 8, 4 * 2**30
# Of the working set, for freed buffers that MLX keeps to use again.
_SHARE_FOR_SPARE_BUFFERS = 1 / 16
# One collection can let go of a model that only the next frees. Other threads may make garbage for
# ever.
_MOST_COLLECTIONS = 4


def recommended_bytes() -> int | None:
    """The device's recommended working set, or None if it has no such limit."""
    size = mx.device_info().get("max_recommended_working_set_size")
    return None if size is None else int(size)


def installed_bytes() -> int:
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def raised_working_set() -> int | None:
    """The most that is sensible for `iogpu.wired_limit_mb`, in bytes.

    None if the device has no such limit, or already has that much.
    """
    now, installed = recommended_bytes(), installed_bytes()
    raised = installed - max(int(_SHARE_FOR_SYSTEM * installed), _LEAST_FOR_SYSTEM)
    return raised if now is not None and raised > now else None


def weight_bytes(*models: nn.Module | None) -> int:
    return array_bytes([model.parameters() for model in models if model is not None])


def array_bytes(tree: Any) -> int:
    leaves = dict(tree_flatten(tree)).values()
    return sum(leaf.nbytes for leaf in leaves if isinstance(leaf, mx.array))


def warn_if_too_large(size: int) -> None:
    limit = recommended_bytes()
    if limit is not None and size > _SHARE_FOR_WEIGHTS * limit:
        warn(
            f"The weights take {size / 1e9:.1f} GB, and this Mac's recommended working set is "
            f"{limit / 1e9:.1f} GB. Generation may be very slow; use a smaller quantization."
        )


def free_spare_buffers() -> None:
    """Gives MLX's spare buffers back to the system.

    Freeing wired buffers under running work has made macOS panic, so this must be rare, and it
    waits for the device first.
    """
    mx.synchronize()
    mx.clear_cache()


def trim_buffer_cache() -> None:
    """Frees the spare buffers if they have piled up."""
    if mx.get_cache_memory() > _SHARE_FOR_SPARE_BUFFERS * (
        recommended_bytes() or installed_bytes()
    ):
        free_spare_buffers()


def return_free_memory() -> None:
    """Gives the system all that a model which has gone has held."""
    for _ in range(_MOST_COLLECTIONS):
        if not gc.collect():
            break
    free_spare_buffers()
    # malloc keeps what is freed: a tokenizer's tables, and without Metal the weights too.
    libc, everything = ctypes.CDLL(None), ctypes.c_size_t(0)
    if sys.platform == "darwin":
        libc.malloc_zone_pressure_relief(None, everything)
    else:
        libc.malloc_trim(everything)


class _WiredLimit:
    """Sets the limit on wired memory while anything generates.

    The limit is the process's, and generations overlap: the last one out restores it.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._users = 0
        self._previous = 0
        self.is_left_alone = False

    @contextmanager
    def __call__(self, *models: nn.Module | None) -> Iterator[None]:
        """Keeps the weights resident, up to the recommended size and never more."""
        limit = recommended_bytes()
        if limit is not None:
            warn_if_too_large(weight_bytes(*models))
        if limit is None or self.is_left_alone:
            yield
            return
        with self._lock:
            if self._users == 0:
                self._previous = mx.set_wired_limit(limit)
            self._users += 1
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                if self._users == 0:
                    mx.synchronize()  # the limit must not change under running work
                    mx.set_wired_limit(self._previous)


wired_limit = _WiredLimit()
