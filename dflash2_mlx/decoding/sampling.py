"""Our sampler: mlx-lm's distribution, in a form that the rejection rule can read."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import mlx.core as mx
from mlx_lm.sample_utils import apply_min_p, apply_top_k, apply_top_p, apply_xtc

from ..checks import number, whole_number
from .noise import Noise

# Below this a temperature picks the best token anyway, and dividing by it overflows.
_LOWEST_TEMPERATURE = 1e-12


@dataclass(frozen=True)
class Sampler:
    temp: float
    top_p: float
    min_p: float
    min_tokens_to_keep: int
    top_k: int
    xtc_probability: float
    xtc_threshold: float
    xtc_special_tokens: tuple[int, ...]
    seed: int | None

    def __call__(self, logprobs: mx.array) -> mx.array:
        """For callers such as mlx-lm. Our loop reads `probabilities` and brings its own noise."""
        if self.temp == 0:
            return mx.argmax(logprobs, axis=-1)
        if self.seed is None:
            return mx.random.categorical(mx.log(self.probabilities(logprobs)))
        return self._noise.draw(self.probabilities(logprobs))

    @cached_property
    def _noise(self) -> Noise:
        return Noise(self.seed)

    def probabilities(self, logprobs: mx.array) -> mx.array:
        """p, `[..., vocab]` in float32. mlx-lm's order: top-p, min-p, XTC, top-k, temperature."""
        logprobs = logprobs.astype(mx.float32)
        if 0 < self.top_p < 1:
            logprobs = apply_top_p(logprobs, self.top_p)
        if self.min_p > 0:
            kept = min(self.min_tokens_to_keep, logprobs.shape[-1])
            logprobs = apply_min_p(logprobs, self.min_p, kept)
        p = self._top_k_and_temperature(logprobs)
        if self.xtc_probability == 0:
            return p
        # XTC tosses a coin for each token, so p is the mixture of the two outcomes.
        excluded = apply_xtc(logprobs, 1.0, self.xtc_threshold, list(self.xtc_special_tokens))
        chance = self.xtc_probability
        return (1 - chance) * p + chance * self._top_k_and_temperature(excluded)

    def _top_k_and_temperature(self, logprobs: mx.array) -> mx.array:
        if 0 < self.top_k < logprobs.shape[-1]:
            logprobs = apply_top_k(logprobs, self.top_k)
        return mx.softmax(logprobs / self.temp, axis=-1)


def make_sampler(
    temp: float = 0.0,
    top_p: float = 0.0,
    min_p: float = 0.0,
    min_tokens_to_keep: int = 1,
    top_k: int = 0,
    xtc_probability: float = 0.0,
    xtc_threshold: float = 0.1,
    xtc_special_tokens: Iterable[int] | None = None,
    *,
    seed: int | None = None,
) -> Sampler:
    """A sampler with the arguments and the distribution of `mlx_lm.sample_utils.make_sampler`.

    It accepts more drafts than mlx-lm's, which hides its distribution. With a `seed`, every
    generation that uses it starts from that seed; without one, from `mx.random`'s state.
    """
    temp = number("temp", temp, 0)
    return Sampler(
        temp=temp and max(temp, _LOWEST_TEMPERATURE),
        top_p=number("top_p", top_p, 0, 1),
        min_p=number("min_p", min_p, 0, 1),
        min_tokens_to_keep=whole_number("min_tokens_to_keep", min_tokens_to_keep),
        top_k=whole_number("top_k", top_k, -1),
        xtc_probability=number("xtc_probability", xtc_probability, 0, 1),
        xtc_threshold=number("xtc_threshold", xtc_threshold, 0, 0.5),
        xtc_special_tokens=tuple(
            whole_number("Each of xtc_special_tokens", token, 0)
            for token in xtc_special_tokens or ()
        ),
        seed=None if seed is None else whole_number("seed", seed, -math.inf),
    )
