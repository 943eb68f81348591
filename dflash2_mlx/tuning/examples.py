"""What a drafter learns from: a stretch of the target's text, with the drafter's context for it."""

from dataclasses import dataclass
from pathlib import Path
from typing import cast

import mlx.core as mx
import numpy as np

from ..decoding.prefix import Prefix
from ..decoding.sequence import Sequence
from ..errors import DFlashError
from ..proposers.dflash import DFlashProposer, DFlashState
from ..system.files import check_safetensors
from ..system.memory import array_bytes

# The most anchors of an example. Of a longer reply, it has the end.
MOST_ANCHORS = 1024
_CONTEXT_WITHOUT_A_WINDOW = 2048


class DiskFullError(DFlashError):
    """An example could not be written."""


@dataclass(frozen=True, eq=False)
class Example:
    """Tuning leaves the keys and values of a context as they are, so it needs no target's pass."""

    tokens: np.ndarray  # [anchors]; a block may start at each
    picks: np.ndarray  # [anchors]: the target's choice after each, as a rule the next of `tokens`
    end: int  # the position after the last of the tokens
    # For each of the drafter's layers, keys and values up to `end`: [1, heads, rows, width].
    context: list[list[mx.array]]

    @property
    def nbytes(self) -> int:
        return array_bytes(self.context)

    def write(self, path: Path) -> None:
        arrays = {"tokens": mx.array(self.tokens), "picks": mx.array(self.picks)}
        for layer, (keys, values) in enumerate(self.context):
            arrays |= {f"keys.{layer}": keys, f"values.{layer}": values}
        try:
            mx.save_safetensors(str(path), arrays | {"end": mx.array(self.end)})
            check_safetensors(path)  # a full disk may show only now
        except (RuntimeError, DFlashError):  # the former is MLX's way to report a failed write
            path.unlink(missing_ok=True)
            raise DiskFullError(
                f"Writing to {path.parent} failed. Free some disk space, or set TMPDIR."
            ) from None

    @classmethod
    def read(cls, path: Path) -> "Example":
        arrays = cast(dict[str, mx.array], mx.load(str(path)))
        mx.eval(arrays)
        tokens, picks, end = (np.array(arrays.pop(name)) for name in ("tokens", "picks", "end"))
        layers = range(len(arrays) // 2)
        context = [[arrays[f"keys.{layer}"], arrays[f"values.{layer}"]] for layer in layers]
        return cls(tokens, picks, int(end), context)


class Recorder:
    """Takes examples from the context that a drafter keeps anyway."""

    def __init__(self, proposer: DFlashProposer) -> None:
        self._proposer = proposer

    def start(self, prefix: Prefix) -> None:
        """Has the context keep the rows that leave its window, from now until `take` or `stop`."""
        self._state(prefix).context.keep_history(MOST_ANCHORS)

    def stop(self, prefix: Prefix) -> None:
        self._state(prefix).context.keep_history(0)

    def take_reply(self, sequence: Sequence) -> Example | None:
        """The reply so far, unless it is too short to draft in."""
        first = sequence.prompt_length
        return self.take(sequence.prefix, first, sequence.tokens[first + 1 :])

    def take(self, prefix: Prefix, first: int, picks: list[int]) -> Example | None:
        """The prefix's tokens from `first` on, as far as there is a pick after each."""
        state = cast(DFlashState, prefix.state_of(self._proposer))
        state.catch_up()
        self.stop(prefix)
        count = min(len(picks), len(prefix.tokens) - first)
        if count < 2:
            return None
        unwanted, anchors = len(prefix.tokens) - first - count, min(count, MOST_ANCHORS)
        context = []
        for layer in state.context.layers:
            end = layer.length - unwanted
            start = max(0, end - anchors - (layer.reach or _CONTEXT_WITHOUT_A_WINDOW))
            # Gathered, as a slice would hold the buffer, which then could not be written in place.
            context.append([mx.take(x, mx.arange(start, end), axis=2) for x in layer.buffers])
        mx.eval(context)
        tokens = np.array(prefix.tokens[first : first + count][-anchors:], np.int32)
        picked = np.array(picks[:count][-anchors:], np.int32)
        return Example(tokens, picked, state.context.position - unwanted, context)

    def _state(self, prefix: Prefix) -> DFlashState:
        return cast(DFlashState, prefix.states[self._proposer])
