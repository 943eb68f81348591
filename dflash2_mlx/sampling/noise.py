"""One sequence's random numbers."""

from collections.abc import Callable, Sequence
from functools import cache
from hashlib import blake2b

import mlx.core as mx
import numpy as np

from ..kernels.launch import on_metal
from ..kernels.trials import compiled_if_sound


class Noise:
    def __init__(self, seed: int | None, start: int = 0) -> None:
        """Positions count from `start`, the length of what was cached before the prompt."""
        self._start = start
        if seed is None:
            # From MLX's state: it moves on with each sequence, and `mx.random.seed` governs it.
            seed = int.from_bytes(
                np.array(mx.random.randint(0, 2**16, (4,))).astype("<u2").tobytes()
            )
        self._seed = seed % 2**64
        self._generator = np.random.default_rng(self._seed)

    def shared_gumbel(self, tokens: mx.array, positions: Sequence[int]) -> mx.array:
        """Gumbel noise that depends only on seed, position and token id, so drafter and target get
        the same. `tokens` is uint32 `[rows or 1, count]`, with one of `positions` for each row."""
        digests = (
            blake2b(f"{self._seed} {self._start + p}".encode(), digest_size=8).digest()
            for p in positions
        )
        keys = np.frombuffer(b"".join(digests), "<u4").reshape(-1, 2)
        gumbel = _fused_gumbel() if on_metal() else hashed_gumbel
        return gumbel(tokens, mx.array(keys[:, :1].copy()), mx.array(keys[:, 1:].copy()))

    # The rest is drawn on the host, which costs the GPU no dispatch. Every number is used once.

    def uniform(self, count: int) -> mx.array:
        """That many numbers in [0, 1)."""
        return mx.array(self._generator.random(count, np.float32))

    def gumbel(self, shape: tuple[int, ...]) -> mx.array:
        return mx.array(self._generator.gumbel(size=shape).astype(np.float32))

    def draw(self, weights: mx.array) -> mx.array:
        """An index along the last axis, in proportion to `weights`."""
        key = mx.random.key(int(self._generator.integers(2**63)))
        return mx.random.categorical(mx.log(weights), key=key)


def hashed_gumbel(tokens: mx.array, first_key: mx.array, second_key: mx.array) -> mx.array:
    bits = _scramble(_scramble(tokens ^ first_key) + second_key)
    # The high values that lift rare tokens come from near 0, where float32 keeps all 32 bits.
    uniform = mx.minimum((bits.astype(mx.float32) + 0.5) / 2.0**32, 0.999999)
    return -mx.log(-mx.log1p(-uniform))


def _scramble(x: mx.array) -> mx.array:
    """A 32-bit permutation in which each input bit flips half of the output bits."""
    x = (x ^ (x >> 16)) * 0x21F0AAAD
    x = (x ^ (x >> 15)) * 0x735A2D97
    return x ^ (x >> 15)


@cache
def _fused_gumbel() -> Callable[..., mx.array]:
    keys = mx.array([[1], [2]], mx.uint32)
    # A row of ids for all positions, and one for each: MLX builds a kernel for either.
    calls = [(mx.arange(32, dtype=mx.uint32).reshape(n, -1), keys, keys + 2) for n in (1, 2)]
    return compiled_if_sound(hashed_gumbel, calls)
