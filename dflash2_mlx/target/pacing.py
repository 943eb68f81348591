"""Running a prompt's chunk two layers at a time, so that its memory does not grow with the depth.

Left to itself, MLX computes last what no later layer needs. A recurrent layer's cache is such a
thing: a copy of three rows, which until then keeps the whole chunk's inputs alive. And a device
keeps the inputs of all the work that is queued on it, which may be many layers' attention scores.
"""

import sys
from collections.abc import Callable, Collection
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.cache import ArraysCache

from .share import Relay, Tape, hidden_of, with_hidden


class Pacer:
    """Starts each layer of one pass as it is built, and then waits for the layer before it. So the
    device always has a layer to work on."""

    def __init__(
        self,
        entries: list[Any],
        recorded: Collection[int] = (),
        meanwhile: Callable[[], None] = lambda: None,
        is_lazy: bool = False,
        relay: Relay | None = None,
    ) -> None:
        """`meanwhile` is called after each layer. With `is_lazy`, nothing is started."""
        self.tape: Tape = {}  # the outputs of the layers `recorded`
        self._recorded, self._meanwhile, self._relay = recorded, meanwhile, relay or {}
        self._recurrent = [entry for entry in entries if isinstance(entry, ArraysCache)]
        self._last_entry = entries[-1] if entries else None
        # Other ranks count on each layer of a share.
        self._needed_up_to = sys.maxsize if relay else max(recorded, default=-1)
        self._is_lazy = is_lazy
        self._has_caches_ahead = True
        self._is_needed = False  # of the output of the layer that is being built
        self._running: mx.array | None = None

    def run_layer(self, index: int, layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
        # Some layers have no entry, so only its arguments tell the last layer that has one.
        fills_last_cache = any(each is self._last_entry for each in (*args, *kwargs.values()))
        if fills_last_cache:
            self._has_caches_ahead = False
        # Of that layer only the cache is needed, for which attention need not run. A scan must.
        scans_last = fills_last_cache and isinstance(self._last_entry, ArraysCache)
        self._is_needed = self._has_caches_ahead or scans_last or index <= self._needed_up_to

        result = layer(*args, **kwargs)
        output = hidden_of(result)
        if index in self._relay:
            output = self._relay[index](output, self.tape)
        if index in self._recorded:
            self.tape[index] = output
        self.start(output)
        self._meanwhile()
        return with_hidden(result, output)

    def start(self, output: mx.array) -> None:
        """Starts a layer or a part of one, if it is needed, and waits for the one before."""
        earlier, self._running = self._running, None
        if self._is_needed and not self._is_lazy:
            # No KV buffer is named: the output needs it anyway, and a held one would be copied.
            mx.async_eval(output, [entry.state for entry in self._recurrent])
            self._running = output
        if earlier is not None:
            mx.eval(earlier)
