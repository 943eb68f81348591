"""What a `Target` must know of a model that is divided among ranks. `ranks/` does the dividing.

A share's own modules hold no collective. So whatever a rank does by itself, such as its probe or a
pass that only finds shapes, involves no other rank. Only `Target`'s real passes are joined.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import mlx.core as mx
import mlx.nn as nn

from ..errors import DFlashError
from .stand_ins import standing_in

Tape = dict[int, mx.array]  # the recorded outputs of one pass, by layer
# By a layer's index: what starts the collectives that are due after it. That gets the layer's
# output and the tape so far, and gives the rows that the pass goes on with.
Relay = Mapping[int, Callable[[mx.array, Tape], mx.array]]


class Share(ABC):
    """One rank's part of a model."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model  # without collectives, so its logits are not the whole model's

    def as_model(self) -> nn.Module:
        """What stands for the model outside a `Target`. It has the weights, but cannot be run."""
        outer = standing_in(self.model, _refuse_call)
        vars(outer)["share"] = self
        return outer

    @abstractmethod
    def joined(self, view: nn.Module, exact: bool) -> nn.Module:
        """A view of `model`, with the collectives that belong inside its layers."""

    @abstractmethod
    def relay(self, layer_ids: Sequence[int], is_prompt: bool) -> Relay:
        """For passes whose features are the outputs of these layers."""

    @abstractmethod
    def gathered(self, value: Any) -> list[Any]:
        """Each rank's `value`, as JSON carries it. It waits for all of them."""


def share_of(model: nn.Module) -> Share | None:
    share = vars(model).get("share")
    return share if isinstance(share, Share) else None


def alone(model: nn.Module) -> nn.Module:
    """The model itself, or a share as it runs without the other ranks."""
    share = share_of(model)
    return share.model if share else model


def hidden_of(result: Any) -> mx.array:
    """Some layers return more than their hidden rows, which come first."""
    return result[0] if isinstance(result, tuple) else result


def with_hidden(result: Any, hidden: mx.array) -> Any:
    return (hidden, *result[1:]) if isinstance(result, tuple) else hidden


def _refuse_call(*_: Any, **__: Any) -> NoReturn:
    raise DFlashError(
        "This model is one rank's share, so calling it would give wrong logits. Give it to "
        "dflash2_mlx's `generate`, `stream_generate` or `batch_generate`."
    )
