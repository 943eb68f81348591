"""The selector: each row's best candidates, and a score for every step between them."""

from collections.abc import Sequence

import mlx.core as mx
import mlx.nn as nn

from ..kernels.choice import Kernels
from ..kernels.pair_scores import NO_ANCHOR
from .config import DrafterConfig


class Selector(nn.Module):
    def __init__(self, config: DrafterConfig) -> None:
        super().__init__()
        assert config.vocab_size is not None
        self.config = config
        self.hidden_projection = nn.Linear(config.hidden_size, config.selector_rank, bias=False)
        # Never quantized in memory: a cycle reads only the candidates' rows.
        self.predecessor_codebook = mx.zeros((config.vocab_size, config.selector_rank))
        self.successor_codebook = mx.zeros((config.vocab_size, config.selector_rank))

    def __call__(
        self,
        hidden: mx.array,
        logits: mx.array,
        candidates: mx.array,
        anchors: Sequence[int],
        drafts: Sequence[int],
        kernels: Kernels,
    ) -> mx.array:
        """The lattice's scores. `logits` are the bare head's, for the candidates alone."""
        by_row = []
        for anchor, count in zip(anchors, drafts, strict=True):
            by_row += [anchor] + [NO_ANCHOR] * (count - 1)
        return kernels.pair_scores(
            logits,
            candidates,
            mx.array(by_row, mx.int32),
            self.hidden_projection(hidden),
            self.predecessor_codebook,
            self.successor_codebook,
            mx.array([self.config.output_multiplier]),
            mx.array([self.config.final_logit_softcapping]),
        )


def independent_scores(logits: mx.array, config: DrafterConfig) -> mx.array:
    """DFlash 1's lattice: a candidate scores the same after every predecessor."""
    return mx.repeat(scaled(logits, config)[:, None], logits.shape[1], axis=1)


def scaled(logits: mx.array, config: DrafterConfig) -> mx.array:
    """The bare head's logits, after the config's multiplier and soft cap."""
    logits = logits * config.output_multiplier
    if (cap := config.final_logit_softcapping) > 0:
        logits = cap * mx.tanh(logits / cap)
    return logits
