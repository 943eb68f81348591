"""Dividing a model among the ranks of a group, before its weights are read."""

from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten

from ..target.parts import find_parts, view_of
from .collectives import Collectives
from .pipeline import check_cutting, staged
from .tensor import TensorShare, check_sharding, sharded


@dataclass(frozen=True)
class Division:
    group: mx.distributed.Group
    pipeline: bool = False  # or else tensor parallelism

    def check(self, model: nn.Module) -> None:
        """Refuses what the architecture alone rules out. The model may be without its weights."""
        (check_cutting if self.pipeline else check_sharding)(model, self.group.size())

    def share(self, model: nn.Module, room: int) -> nn.Module:
        """This rank's share of a lazy model, which is used up. All ranks call this together.

        `room` is the memory that this rank has for the model and its caches.
        """
        collectives = Collectives(self.group)
        if self.pipeline:
            return staged(_for_rank(model, collectives.rank), collectives, room).as_model()
        own = sharded(model, collectives.rank, collectives.size)
        return TensorShare(_for_rank(own, collectives.rank), collectives).as_model()


def read_share(model: nn.Module) -> None:
    """Reads the weights. Each is read whole and then divided, so they take turns."""
    for weight in dict(tree_flatten(model.parameters())).values():
        mx.eval(weight)


class _NoHead(nn.Module):
    """Repeats the hidden rows to the width of logits, so that a follower's checks can see them."""

    def __init__(self, vocab_size: int) -> None:
        super().__init__()
        self.vocab_size = vocab_size

    def __call__(self, hidden: mx.array) -> mx.array:
        return mx.take(hidden, mx.arange(self.vocab_size) % hidden.shape[-1], axis=-1)


def _for_rank(model: nn.Module, rank: int) -> nn.Module:
    """Only rank 0 has the head, so no logits are gathered and the drafter needs no collective."""
    parts = find_parts(model)

    def replace(original: Any, view: Any) -> Any:
        return _NoHead(parts.vocab_size) if original is parts.head else view

    return view_of(model, replace) if rank else model
