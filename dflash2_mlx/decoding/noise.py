"""One sequence's random numbers."""

import mlx.core as mx
import numpy as np


class Noise:
    """Drawn on the host, so they cost the GPU no dispatch. Every number is used once."""

    def __init__(self, seed: int | None) -> None:
        if seed is None:
            # From MLX's state: it moves on with each sequence, and `mx.random.seed` governs it.
            self._generator = np.random.default_rng(np.array(mx.random.randint(0, 2**24, (4,))))
        else:
            self._generator = np.random.default_rng(seed % 2**64)

    def uniform(self, count: int) -> mx.array:
        """In [0, 1)."""
        return mx.array(self._generator.random(count, np.float32))

    def gumbel(self, shape: tuple[int, ...]) -> mx.array:
        return mx.array(self._generator.gumbel(size=shape).astype(np.float32))

    def draw(self, weights: mx.array) -> mx.array:
        """An index along the last axis, in proportion to `weights`."""
        key = mx.random.key(int(self._generator.integers(2**63)))
        return mx.random.categorical(mx.log(weights), key=key)
