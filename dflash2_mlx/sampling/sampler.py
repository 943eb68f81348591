"""Our sampler: mlx-lm's distribution, in a form that serves rows with different options at once."""

import math
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np
from mlx_lm.sample_utils import apply_top_k, apply_top_p, apply_xtc

from ..checks import number, whole_number
from ..kernels.choice import SAMPLER_TOP_KS, best_of_rows, choose_top_ks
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
        """Draws a token, for callers such as mlx-lm. Our own cycle uses `support_of`."""
        if self.temp == 0:
            return mx.argmax(logprobs, axis=-1)
        if self.seed is None:
            return mx.random.categorical(mx.log(self.probabilities(logprobs)))
        return self._noise.draw(self.probabilities(logprobs))

    @cached_property
    def _noise(self) -> Noise:
        return Noise(self.seed)

    def probabilities(self, logits: mx.array) -> mx.array:
        """p, `[..., vocab]` in float32, from logits or log-probabilities."""
        rows = logits.reshape(-1, logits.shape[-1])
        ids, scores = support_of([self], rows)
        p = mx.softmax(scores, axis=-1)
        if p.shape != rows.shape:
            p = mx.put_along_axis(mx.zeros(rows.shape), ids, p, axis=-1)
        return p.reshape(logits.shape)

    def kind(self, vocab: int) -> Hashable:
        """Samplers of one kind can share a call of `support_of`, and none slows the others much."""
        if self.needs_only_top_k(vocab):
            return max(self.top_k, SAMPLER_TOP_KS[-1])
        xtc = self.xtc_probability, self.xtc_threshold, self.xtc_special_tokens, self.top_k
        return self.has_top_p, self.min_tokens_to_keep, xtc if self.xtc_probability else None

    def needs_only_top_k(self, vocab: int) -> bool:
        return 0 < self.top_k < vocab and self.xtc_probability == 0

    @property
    def has_top_p(self) -> bool:
        return 0 < self.top_p < 1

    @property
    def log_min_p(self) -> float:
        return math.log(self.min_p) if self.min_p else -math.inf


class Support(NamedTuple):
    """The tokens that each row may draw. Any other token's p is zero."""

    ids: mx.array  # [rows, count], or [1, vocab] for all tokens in order
    scores: mx.array  # [rows, count], float32: log p, plus any constant for each row

    def best_with(self, noise: mx.array) -> mx.array:
        """With Gumbel noise, a draw for each row."""
        best = mx.argmax(self.scores + noise, axis=-1, keepdims=True)
        return mx.take_along_axis(mx.broadcast_to(self.ids, self.scores.shape), best, axis=-1)[:, 0]

    def places_of(self, tokens: mx.array) -> tuple[mx.array, mx.array]:
        """For `[rows, any]` of several rows: where each token is in its row, and whether it is."""
        if len(self.ids) < len(tokens):
            return tokens, mx.array(True)
        is_at = tokens[:, :, None] == self.ids[:, None]
        return mx.argmax(is_at, axis=-1), is_at.any(axis=-1)


def support_of(samplers: Sequence[Sampler], logits: mx.array) -> Support:
    """The filtered distribution of `[rows, vocab]`. The samplers are of one kind, and there is one
    for each row, or one for all."""
    logits = logits.astype(mx.float32)
    if samplers[0].needs_only_top_k(logits.shape[1]):
        return _among_top_k(samplers, logits)
    return Support(
        mx.arange(logits.shape[1], dtype=mx.uint32)[None], _over_vocabulary(samplers, logits)
    )


def _among_top_k(samplers: Sequence[Sampler], logits: mx.array) -> Support:
    """Top-p and min-p keep the best few too, so they need only the top k, and no full sort."""
    best, ids = best_of_rows(logits, max(each.top_k for each in samplers))
    # How far below its row's best each place may be.
    floors = np.full((len(samplers), best.shape[1]), np.inf, np.float32)
    for row, each in zip(floors, samplers, strict=True):
        row[: each.top_k] = each.log_min_p
        row[: min(each.min_tokens_to_keep, each.top_k)] = -np.inf
    below_best = best - best[:, :1]
    stays = below_best >= mx.array(floors)
    if any(each.has_top_p for each in samplers):
        top_p = _column(each.top_p if each.has_top_p else math.inf for each in samplers)
        mass = mx.exp(best - mx.logsumexp(logits, axis=-1, keepdims=True))
        needed = mx.cumsum(mass, axis=-1, inclusive=False) < top_p
        # By value, so that tokens which tie with the last needed one stay, as in mlx-lm.
        stays &= best >= mx.where(needed, best, mx.inf).min(axis=-1, keepdims=True)
    temp = _column(each.temp for each in samplers)
    return Support(ids, mx.where(stays, below_best / temp, -mx.inf))


def _over_vocabulary(samplers: Sequence[Sampler], logits: mx.array) -> mx.array:
    """The scores, filtered in mlx-lm's order: top-p, min-p, XTC, top-k, temperature."""
    shared, vocab = samplers[0], logits.shape[1]
    scores, temp = logits - logits.max(axis=-1, keepdims=True), _column(s.temp for s in samplers)
    if shared.has_top_p:
        top_p: Any = _column(each.top_p for each in samplers)  # it broadcasts like a number
        scores = apply_top_p(scores, top_p)
    if any(each.min_p for each in samplers):
        floor = _column(each.log_min_p for each in samplers)
        unfiltered, scores = scores, mx.where(scores < floor, -mx.inf, scores)
        if shared.min_tokens_to_keep > 1:
            values, ids = best_of_rows(unfiltered, min(shared.min_tokens_to_keep, vocab))
            scores = mx.put_along_axis(scores, ids, values, axis=-1)
    if not (chance := shared.xtc_probability):
        return scores / temp

    def finished(scores: mx.array) -> mx.array:
        scores = apply_top_k(scores, shared.top_k) if 0 < shared.top_k < vocab else scores
        return mx.softmax(scores / temp, axis=-1)

    # XTC tosses a coin for each token, so p is the mixture of the two outcomes.
    excluded = apply_xtc(scores, 1.0, shared.xtc_threshold, list(shared.xtc_special_tokens))
    return mx.log((1 - chance) * finished(scores) + chance * finished(excluded))


def _column(values: Iterable[float]) -> mx.array:
    return mx.array([[value] for value in values], mx.float32)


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

    It accepts more drafts than mlx-lm's, which hides its distribution. With a `seed`, the reply is
    exact: it depends on the seed alone, however it is drafted. Without one, it draws from
    `mx.random`.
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
