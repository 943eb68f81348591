"""Running a prompt's chunk two layers at a time, so that its memory does not grow with the depth.

Left to itself, MLX computes last what no later layer needs. A recurrent layer's cache is such a
thing: a copy of three rows, which until then keeps the whole chunk's inputs alive. And a device
keeps the inputs of all the work that is queued on it, which may be many layers' attention scores.
"""

from collections.abc import Callable, Collection
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.cache import ArraysCache


class Pacer:
    """Starts each layer of one pass as it is built, and then waits for the layer before it. So the
    device always has a layer to work on."""

    def __init__(
        self,
        entries: list[Any],
        recorded: Collection[int] = (),
        meanwhile: Callable[[], None] = lambda: None,
        is_lazy: bool = False,
    ) -> None:
        """`meanwhile` is called after each layer. With `is_lazy`, nothing is started."""
        self.tape: dict[int, mx.array] = {}  # the outputs of the layers `recorded`
        self._recorded, self._meanwhile = recorded, meanwhile
        self._recurrent = [entry for entry in entries if isinstance(entry, ArraysCache)]
        # Of the last layer with a cache, only the cache is needed, unless it gives a feature.
        needed = max(len(entries) - 1, max(recorded, default=-1) + 1)
        self._layers_left = 0 if is_lazy else needed
        self._running: mx.array | None = None

    def run_layer(self, index: int, layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
        result = layer(*args, **kwargs)
        # Some layers return more than their hidden rows, which come first.
        output = result[0] if isinstance(result, tuple) else result
        if index in self._recorded:
            self.tape[index] = output
        self.start(output)
        self._layers_left -= 1
        self._meanwhile()
        return result

    def start(self, output: mx.array) -> None:
        """Starts a layer or a part of one, if it is needed, and waits for the one before."""
        earlier, self._running = self._running, None
        if self._layers_left > 0:
            # No KV buffer is named: the output needs it anyway, and a held one would be copied.
            mx.async_eval(output, [entry.state for entry in self._recurrent])
            self._running = output
        if earlier is not None:
            mx.eval(earlier)
