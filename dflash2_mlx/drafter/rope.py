"""The drafter's own rotary positions, which cover the whole head whatever the target's do."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import mlx.core as mx
import numpy as np

from ..checks import flag, number
from ..errors import DFlashError


@dataclass(frozen=True)
class Rope:
    dims: int
    theta: float
    kind: str = "default"
    factor: float = 1.0
    original_length: float = 4096.0
    # In turns over the original length: faster pairs are left alone, slower ones are stretched.
    fast: float = 32.0
    slow: float = 1.0
    truncate: bool = True
    attention_factor: float = 1.0  # on queries and keys alike; attention folds it into its scale

    def __call__(self, x: mx.array, offset: int) -> mx.array:
        periods = self._periods
        base = self.theta if periods is None else None
        return mx.fast.rope(
            x, self.dims, traditional=False, base=base, scale=1.0, offset=offset, freqs=periods
        )

    @cached_property
    def _periods(self) -> mx.array | None:
        """Positions per radian for each pair of channels; None for the plain series."""
        if self.kind == "default":
            return None
        periods = self.theta ** (np.arange(0, self.dims, 2) / self.dims)
        if self.kind == "linear":
            kept = np.zeros_like(periods)
        elif self.kind == "llama3":
            turns = self.original_length / (2 * math.pi * periods)
            kept = np.clip((turns - self.slow) / (self.fast - self.slow), 0, 1)
        else:
            kept = 1 - self._yarn_ramp()
        return mx.array((periods / (kept + (1 - kept) / self.factor)).astype(np.float32))

    def _yarn_ramp(self) -> np.ndarray:
        """How far YaRN stretches each pair of channels, from 0 to 1. It is linear in the pair's
        index, between the pairs with `fast` and `slow` turns."""
        first, last = (
            self.dims / 2 * math.log(self.original_length / (2 * math.pi * turns), self.theta)
            for turns in (self.fast, self.slow)
        )
        if self.truncate:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, self.dims - 1)
        return np.clip((np.arange(self.dims // 2) - first) / max(last - first, 1e-3), 0, 1)


def parse_rope(keys: dict[str, Any], dims: int) -> Rope:
    """Reads `rope_parameters`, or `rope_theta` with `rope_scaling`."""
    block: dict[str, Any] = {}
    for name in ("rope_scaling", "rope_parameters"):
        if not isinstance(keys.get(name, {}), dict):
            raise DFlashError(f"{name} must be a JSON object.")
        block |= {key: value for key, value in keys.get(name, {}).items() if value is not None}
    theta = number("rope_theta", block.get("rope_theta", keys.get("rope_theta")), 2)
    kind = block.get("rope_type", block.get("type", "default"))
    if kind == "default":
        return Rope(dims, theta)
    if kind not in ("yarn", "linear", "llama3"):
        raise DFlashError(f"rope_type is {kind!r:.40}; default, yarn, linear and llama3 work.")

    def positive(key: str, default: float | None = None) -> float:
        return number(key, block.get(key, default), 1e-6, 1e12)

    factor = positive("factor")
    length = positive("original_max_position_embeddings", keys.get("max_position_embeddings", 4096))
    if kind == "llama3":
        fast, slow = positive("high_freq_factor", 4), positive("low_freq_factor", 1)
    else:
        fast, slow = positive("beta_fast", 32), positive("beta_slow", 1)
    if fast <= slow:
        raise DFlashError(f"RoPE's fast bound, {fast}, must be above its slow bound, {slow}.")

    def gain(key: str, default: float) -> float:
        return 1 + 0.1 * number(key, block.get(key, default), 0, 100) * math.log(max(factor, 1))

    scale = gain("mscale", 1) / gain("mscale_all_dim", 0) if kind == "yarn" else 1.0
    truncate = flag("truncate", block.get("truncate", True))
    return Rope(
        dims, theta, kind, factor, length, fast, slow, truncate, positive("attention_factor", scale)
    )
