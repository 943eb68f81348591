"""A pipeline: each rank has whole layers. The last rank has the first, and rank 0 the last.

A pass has one hand-off from each rank to the next. It carries the hidden rows, and beside them the
features of all earlier layers, so that rank 0 ends up with all that the drafter needs.
"""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from ..errors import DFlashError
from ..system.memory import weight_bytes
from ..target.parts import model_name, view_of
from ..target.share import Relay, Share, Tape
from ..target.stage import Absent, Stage
from .collectives import Collectives
from .wiring import Uncuttable, Wires, cuts_of, wiring


class PipelineShare(Share):
    def __init__(
        self, model: nn.Module, collectives: Collectives, layers: range, dtype: mx.Dtype
    ) -> None:
        """`layers` are this rank's, and give rows of `dtype`."""
        super().__init__(model)
        self.layers, self._collectives, self._dtype = layers, collectives, dtype

    def joined(self, view: nn.Module, exact: bool) -> nn.Module:
        return view

    def relay(self, layer_ids: Sequence[int], is_prompt: bool) -> Relay:
        # Both ends of a hand-off come after the same layer. So they are on the same side of any
        # pass that runs while a prompt's chunk is paused.
        def riders(layer: int) -> list[int]:
            return sorted({each for each in layer_ids if each < layer})

        before, last, relay = self.layers[0] - 1, self.layers[-1], {}
        if before >= 0:
            relay[before] = partial(self._receive, riders(before), is_prompt)
        if self._collectives.rank:
            relay[last] = partial(self._send, riders(last))
        return relay

    def gathered(self, value: Any) -> list[Any]:
        return self._collectives.gathered(value)

    def _receive(self, riders: list[int], waits: bool, like: mx.array, tape: Tape) -> mx.array:
        shape = (1 + len(riders), *like.shape)
        parcel = self._collectives.receive(shape, self._dtype, self._collectives.rank + 1)
        # A chunk takes the earlier ranks seconds, and Metal ends work that waits for so long.
        (mx.eval if waits else mx.async_eval)(parcel)
        output, *features = parcel
        tape.update(zip(riders, features, strict=True))
        return output

    def _send(self, riders: list[int], output: mx.array, tape: Tape) -> mx.array:
        parcel = mx.stack([output, *(tape[each] for each in riders)]).astype(self._dtype)
        mx.async_eval(self._collectives.send(parcel, self._collectives.rank - 1))
        return output


def check_cutting(model: nn.Module, size: int) -> list[Wires]:
    """Refuses a model that has no stages for so many ranks. It may be without its weights."""
    try:
        wires = wiring(model)
    except Uncuttable as error:
        raise DFlashError(
            f"--pipeline cannot cut {model_name(model)}: {error}. Run it on one Mac."
        ) from None
    if (most := len(cuts_of(wires)) + 1) < size:
        reason = f"it has {len(wires)} layers"
        if borrowers := [index for index, each in enumerate(wires) if each.lender < index]:
            first = borrowers[0]
            reason = f"layers such as {first} use the keys or state of layer {wires[first].lender}"
        raise DFlashError(
            f"--pipeline cannot cut {model_name(model)} for {size} ranks, as {reason}. "
            f"Use at most {most}."
        )
    return wires


def split(sizes: Sequence[int], cuts: Sequence[int], rooms: Sequence[int]) -> list[range]:
    """Each rank's layers, whose `sizes` fill about the same part of each rank's room. A layer's
    caches grow with its weights, so all ranks then hold about the same context."""
    before = list(accumulate(sizes, initial=0))
    in_order, bounds = [max(room, 1) for room in reversed(rooms)], [0]
    for stage, room in enumerate(in_order[:-1]):
        done, later = before[bounds[-1]], len(in_order) - stage - 2
        wanted = done + (before[-1] - done) * room / sum(in_order[stage:])
        possible = [cut for cut in cuts[: len(cuts) - later] if cut > bounds[-1]]
        bounds.append(min((abs(before[cut] - wanted), cut) for cut in possible)[1])
    return [range(*ends) for ends in pairwise([*bounds, len(sizes)])][::-1]


def staged(whole: nn.Module, collectives: Collectives, room: int) -> PipelineShare:
    """This rank's stage of a lazy model. `room` is its memory for the model and its caches."""
    wires = check_cutting(whole, collectives.size)
    sizes = [weight_bytes(layer) for layer in whole.layers]
    rooms = collectives.gathered(room - (weight_bytes(whole) - sum(sizes)))
    layers = split(sizes, cuts_of(wires), rooms)[collectives.rank]
    absent = {
        id(layer): Absent(layer, own.dtype, own.extras)
        for index, (layer, own) in enumerate(zip(whole.layers, wires, strict=True))
        if index not in layers
    }
    cut = view_of(whole, lambda original, view: absent.get(id(original), view))
    entries = sorted({place for index in layers for place in wires[index].entries})
    return PipelineShare(Stage(whole, cut, entries), collectives, layers, wires[0].dtype)
