"""The decoder of rank 0, for a model that several ranks share."""

from typing import Any, cast

import mlx.nn as nn

from ..images.vision import Vision
from ..ranks.rank import Rank
from ..ranks.replay import LeadingTarget
from ..sampling.acceptance import Token
from ..sampling.sampler import check_sampling_kernels
from ..target.target import Target
from .decoder import Decoder
from .drafting import proposer_for


class LeadingDecoder(Decoder):
    """The same cycle, on a target whose calls the other ranks replay."""

    def __init__(self, rank: Rank, model: nn.Module, drafter: Any, vision: Vision | None) -> None:
        proposer = proposer_for(model, drafter)
        target = LeadingTarget(rank, proposer.layer_ids if proposer else ())
        super().__init__(model, drafter, vision, target=cast(Target, target))
        check_sampling_kernels(self.target.parts.vocab_size)
        self._rank = rank

    def step(self, *args: Any, **kwargs: Any) -> list[list[Token]]:
        """The cycle waits for its pass outside the target, so all of it is watched."""
        with self._rank.watched():
            return super().step(*args, **kwargs)
