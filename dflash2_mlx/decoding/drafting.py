"""The drafter's lattice, read as one walk on the GPU or as probabilities on the host."""

import mlx.core as mx
import numpy as np

from ..sampling.acceptance import Match
from ..sampling.proposal import Proposal
from .forecast import HostLattice
from .prefix import Prefix
from .record import Experience


class Drafting:
    def __init__(self, prefix: Prefix, rule: Match) -> None:
        assert prefix.pair is not None
        self._prefix, self._rule, self._pair = prefix, rule, prefix.pair
        config = prefix.pair.drafter.config
        self.start = prefix.start
        self.record = prefix.pair.record
        self.trained_depth = max(config.block_size - 1, 1)
        # Without a selector, rows sampled alone rarely fit together: the best token does better.
        self._temperature = rule.temperature if config.selector_rank else None

    @property
    def experience(self) -> Experience:
        temperature = self._rule.temperature
        sampling = "hidden" if temperature is None else "ours" if temperature else "greedy"
        return self.record.experience[sampling]

    def walk(self, tokens: list[int], depth: int) -> Proposal:
        """No wait: it runs while the host builds the verify pass."""
        lattice = self._prefix.lattice(tokens[-1], depth)
        noise, temperature = self._noise(lattice.candidates, len(tokens)), self._temperature or 1.0
        path, q = self._pair.kernels.walk(
            lattice.scores, lattice.candidates, noise, mx.array([temperature])
        )
        mx.async_eval(path, q)
        return Proposal(path, None, lattice.candidates, q) if self._temperature else Proposal(path)

    def host_lattice(self, tokens: list[int], depth: int) -> HostLattice:
        """One wait."""
        lattice = self._prefix.lattice(tokens[-1], depth)
        arrays = (lattice.candidates, lattice.scores, self._noise(lattice.candidates, len(tokens)))
        mx.async_eval(arrays)
        self._prefix.close_block()  # host work, while the GPU drafts
        mx.async_eval(self._prefix.target_arrays)  # GPU work, while the host grows the drafts
        mx.eval(arrays)

        candidates, scores, noise = map(np.array, arrays)
        # A drafter that overflows must cost speed alone.
        scores = np.clip(np.nan_to_num(scores.astype(np.float64)), -1e9, 1e9)
        if self._temperature:
            scores = scores / self._temperature + noise[:, None]
        weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
        return HostLattice(candidates.tolist(), weights / weights.sum(axis=-1, keepdims=True))

    def _noise(self, candidates: mx.array, position: int) -> mx.array:
        if self._temperature:
            return self._rule.draft_noise(candidates, position)
        return mx.array(np.zeros(candidates.shape, np.float32))
