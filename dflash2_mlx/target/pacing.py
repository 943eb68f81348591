"""Running a prompt's chunk two layers at a time, so that its memory does not grow with the depth.

Left to itself, MLX computes last what no later layer needs. A recurrent layer's cache is such a
thing: a copy of three rows, which until then keeps the whole chunk's inputs alive. And a device
keeps the inputs of all the work that is queued on it, which may be many layers' attention scores.
"""

from collections.abc import Callable
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.cache import ArraysCache

from .views import Recorder


class Pacer:
    """Starts each layer of one pass as it is built, and then waits for the layer before it. So the
    device always has a layer to work on."""

    def __init__(
        self, model: nn.Module, entries: list[Any], last_feature: int, meanwhile: Callable[[], None]
    ) -> None:
        self._meanwhile = meanwhile
        self._layer_types = {type(layer) for layer in model.layers}
        self._recurrent = [entry for entry in entries if isinstance(entry, ArraysCache)]
        # Of the last layer with a cache, only the cache is needed, unless it gives a feature.
        self._layers_left = max(len(entries) - 1, last_feature + 1)
        self._running: list[Any] = []

    def stand_in(self, module: Any) -> Any:
        """What replaces `module` in the pass's view of the model."""
        return Recorder(module, self._start) if type(module) in self._layer_types else module

    def _start(self, output: mx.array) -> None:
        earlier, self._running = self._running, []
        if self._layers_left:
            self._layers_left -= 1
            # No KV buffer is named: the output needs it anyway, and a held one would be copied.
            mx.async_eval(output, [entry.state for entry in self._recurrent])
            self._running = [output]
        mx.eval(earlier)
        self._meanwhile()
