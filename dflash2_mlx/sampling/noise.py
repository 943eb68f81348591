"""One sequence's random numbers."""

from collections.abc import Callable, Iterable
from functools import cache
from hashlib import blake2b

import mlx.core as mx
import numpy as np

from ..kernels.launch import on_metal
from ..kernels.trials import Calls, compiled_if_sound

# With these as the second key, token 0 hashes to 0, to 2 ** (8, 11, 16, 22, 27), and near 2 ** 32.
_TAIL_KEYS = (
    *(0x00000000, 0x4E36DCE2, 0x71B4E714, 0xE26E2DA7),
    *(0x2CDB7331, 0x77051DFC, 0x7C5ECA5A, 0xD629356C),
)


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

    def keys(self, positions: Iterable[int]) -> np.ndarray:
        """What `shared_gumbel` needs of the seed and these positions: uint32 `[positions, 2]`."""
        digests = (
            blake2b(f"{self._seed} {self._start + p}".encode(), digest_size=8).digest()
            for p in positions
        )
        return np.frombuffer(b"".join(digests), "<u4").reshape(-1, 2)

    def shared_gumbel(self, tokens: mx.array, positions: Iterable[int]) -> mx.array:
        return shared_gumbel(tokens, self.keys(positions))

    # The rest is drawn on the host, which costs the GPU no dispatch. Every number is used once.

    def uniform(self, count: int) -> np.ndarray:
        """That many numbers in [0, 1)."""
        return self._generator.random(count, np.float32)

    def gumbel(self, shape: tuple[int, ...]) -> mx.array:
        return mx.array(self._generator.gumbel(size=shape).astype(np.float32))

    def draw(self, weights: mx.array) -> mx.array:
        """An index along the last axis, in proportion to `weights`."""
        key = mx.random.key(int(self._generator.integers(2**63)))
        return mx.random.categorical(mx.log(weights), key=key)


def shared_gumbel(tokens: mx.array, keys: np.ndarray) -> mx.array:
    """Gumbel noise that depends only on seed, position and token id, so drafter and target get the
    same. `tokens` is uint32 `[rows or 1, count]`, with `Noise.keys` for each row."""
    return choose_gumbel()(tokens, mx.array(keys[:, :1].copy()), mx.array(keys[:, 1:].copy()))


def hashed_gumbel(tokens: mx.array, first_key: mx.array, second_key: mx.array) -> mx.array:
    uniform = _hashed_uniform(tokens, first_key, second_key)
    # Not `log1p`: compiled for Metal it uses the fast logarithm, whose error there can exceed its
    # value. Infinite noise would let any token win.
    series = uniform * (1 + uniform * (1 / 2 + uniform * (1 / 3 + uniform / 4)))
    return -mx.log(mx.where(uniform < 1 / 32, series, -mx.log(1 - uniform)))


def _hashed_uniform(tokens: mx.array, first_key: mx.array, second_key: mx.array) -> mx.array:
    bits = _scramble(_scramble(tokens ^ first_key) + second_key)
    # The high values that lift rare tokens come from near 0, where float32 keeps all 32 bits.
    return mx.minimum((bits.astype(mx.float32) + 0.5) / 2.0**32, 0.999999)


def _scramble(x: mx.array) -> mx.array:
    """A 32-bit permutation in which each input bit flips half of the output bits."""
    x = (x ^ (x >> 16)) * 0x21F0AAAD
    x = (x ^ (x >> 15)) * 0x735A2D97
    return x ^ (x >> 15)


def gumbel_examples() -> Calls:
    """Arguments that reach both tails, with one row of ids for all positions and with a row for
    each: MLX builds a kernel for either."""
    second = mx.array(_TAIL_KEYS, mx.uint32)[:, None]
    tokens = np.arange(32, dtype=np.uint32)
    ids = (mx.array(np.tile(tokens, (rows, 1))) for rows in (1, len(second)))
    return [(each, mx.zeros_like(second), second) for each in ids]


def exact_gumbel(tokens: mx.array, first_key: mx.array, second_key: mx.array) -> mx.array:
    """What `hashed_gumbel` must give, with the logarithms in float64 on the host."""
    uniform = np.array(_hashed_uniform(tokens, first_key, second_key), np.float64)
    return mx.array(-np.log(-np.log1p(-uniform)).astype(np.float32))


@cache
def choose_gumbel() -> Callable[..., mx.array]:
    """`hashed_gumbel`, as one kernel where there is Metal and that gives the same."""
    if not on_metal():
        return hashed_gumbel
    compiled = compiled_if_sound(hashed_gumbel, gumbel_examples())
    return compiled if _is_alike_in_each_build(compiled) else hashed_gumbel


def _is_alike_in_each_build(gumbel: Callable[..., mx.array]) -> bool:
    """A lone row takes a build of its own, and an exact reply needs the same bits from it."""
    for tokens, first, second in gumbel_examples():
        alone = [gumbel(tokens[:1], first[:1], key[None]) for key in second]
        if not mx.array_equal(mx.concatenate(alone), gumbel(tokens, first, second)):
            return False
    return True
