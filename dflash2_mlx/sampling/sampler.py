"""Our sampler: mlx-lm's distribution, in a form that the rejection rule can read."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import mlx.core as mx
from mlx_lm.sample_utils import apply_min_p, apply_top_k, apply_top_p, apply_xtc

from ..checks import number, whole_number
from ..kernels.choice import best_of_rows, choose_top_ks
from .noise import Noise, choose_gumbel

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
        """Draws a token, for callers such as mlx-lm. Our own cycle uses the methods below."""
        if self.temp == 0:
            return mx.argmax(logprobs, axis=-1)
        if self.seed is None:
            return mx.random.categorical(mx.log(self.probabilities(logprobs)))
        return self._noise.draw(self.probabilities(logprobs))

    @cached_property
    def _noise(self) -> Noise:
        return Noise(self.seed)

    def pick(self, logits: mx.array, noise: Noise, positions: Sequence[int]) -> mx.array:
        """A draw for each row of `[rows, vocab]`, from the seed and its position alone."""
        ids, p = self._support(logits)
        best = mx.argmax(mx.log(p) + noise.shared_gumbel(ids, positions), axis=-1, keepdims=True)
        return mx.take_along_axis(mx.broadcast_to(ids, p.shape), best, axis=-1)[:, 0]

    def probabilities(self, logits: mx.array) -> mx.array:
        """p, `[..., vocab]` in float32, from logits or log-probabilities."""
        rows = logits.reshape(-1, logits.shape[-1])
        ids, p = self._support(rows)
        if p.shape != rows.shape:
            p = mx.put_along_axis(mx.zeros(rows.shape), ids, p, axis=-1)
        return p.reshape(logits.shape)

    def _support(self, logits: mx.array) -> tuple[mx.array, mx.array]:
        """Token ids `[rows or 1, count]` and their p `[rows, count]`; any other token's is zero."""
        logits, vocab = logits.astype(mx.float32), logits.shape[-1]
        if 0 < self.top_k < vocab and self.xtc_probability == 0:
            return self._among_top_k(logits)
        logprobs = logits - mx.logsumexp(logits, axis=-1, keepdims=True)
        return mx.arange(vocab, dtype=mx.uint32)[None], self._over_vocabulary(logprobs)

    def _among_top_k(self, logits: mx.array) -> tuple[mx.array, mx.array]:
        """The filtered distribution, from the best k tokens alone.

        Top-p and min-p keep the best few too, so they need only the top k, and no full sort.
        """
        best, ids = best_of_rows(logits, self.top_k)
        if 0 < self.top_p < 1:
            mass = mx.exp(best - mx.logsumexp(logits, axis=-1, keepdims=True))
            needed = mx.cumsum(mass, axis=-1, inclusive=False) < self.top_p
            # By value, so that tokens which tie with the last needed one stay, as in mlx-lm.
            lowest = mx.where(needed, best, mx.inf).min(axis=-1, keepdims=True)
            best = mx.where(best < lowest, -mx.inf, best)
        if self.min_p > 0:
            spared = mx.arange(self.top_k) < min(self.min_tokens_to_keep, self.top_k)
            best = mx.where(spared | (best >= best[:, :1] + math.log(self.min_p)), best, -mx.inf)
        return ids, mx.softmax((best - best[:, :1]) / self.temp, axis=-1)

    def _over_vocabulary(self, logprobs: mx.array) -> mx.array:
        """The filtered distribution, in mlx-lm's order: top-p, min-p, XTC, top-k, temperature."""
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


def check_sampling_kernels(vocab: int) -> None:
    """Builds, checks and times them now, or a reply would do that inside a shared cycle."""
    choose_top_ks(vocab)
    choose_gumbel()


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

    It accepts more drafts than mlx-lm's, which hides its distribution. With a `seed`, the text
    depends on the seed alone, however it is drafted; without one, on `mx.random`'s state.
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
