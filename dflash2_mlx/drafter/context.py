"""The drafter's keys and values for the context."""

from collections.abc import Sequence

import mlx.core as mx

from ..kernels.sight import Stored

# Free rows at the end of a buffer, so that most cycles write in place.
SPARE_ROWS = 256


class LayerContext:
    """One layer's buffers, `[1, heads, capacity, head_dim]`, with `length` rows in use."""

    def __init__(self, window: int | None) -> None:
        self.reach = None if window is None else window - 1  # context rows that the anchor sees
        self.buffers: list[mx.array] = []
        self.length = 0
        self.history = 0  # rows that stay beyond that reach, for tuning

    def append(self, keys: mx.array, values: mx.array, block_rows: int = 0) -> Stored:
        """Stores rows, and returns the keys and values that a block can see, its own last.

        The last `block_rows` are scratch: the next call overwrites them, so nothing is rolled back.
        """
        end = self.length + keys.shape[2]
        if self.buffers and end <= self.buffers[0].shape[2]:
            for buffer, rows in zip(self.buffers, (keys, values), strict=True):
                buffer[:, :, self.length : end] = rows
        else:
            end = self._rebuild([keys, values], block_rows)
        self.length = end - block_rows
        start = self._first_visible(self.length)
        keys, values = (buffer[:, :, start:end] for buffer in self.buffers)
        return Stored(keys, values, self.buffers, start)

    def visible(self) -> list[mx.array]:
        """The keys and values that the next block will see."""
        start = self._first_visible(self.length)
        return [buffer[:, :, start : self.length] for buffer in self.buffers]

    def _rebuild(self, new: list[mx.array], block_rows: int) -> int:
        """Moves to fresh buffers without the rows past the window; returns the rows in use."""
        if self.buffers:
            new = [
                mx.concatenate([buffer[:, :, : self.length], rows], axis=2)
                for buffer, rows in zip(self.buffers, new, strict=True)
            ]
        total = new[0].shape[2]
        start = self._first_visible(total - block_rows - self.history)
        spare = [(0, 0), (0, 0), (0, SPARE_ROWS), (0, 0)]
        self.buffers = [mx.pad(rows[:, :, start:], spare) for rows in new]
        return total - start

    def _first_visible(self, length: int) -> int:
        return 0 if self.reach is None else max(0, length - self.reach)


class ContextCache:
    def __init__(self, windows: Sequence[int | None]) -> None:
        self.layers = [LayerContext(window) for window in windows]
        # Of the next row. RoPE is relative, so it may lag the target's by a constant.
        self.position = 0

    def keep_history(self, rows: int) -> None:
        for layer in self.layers:
            layer.history = rows

    def skip_unseen(self, features: mx.array, upcoming: int) -> mx.array:
        """Passes over rows that no layer will see once `upcoming` more follow; returns the rest."""
        reaches = [layer.reach + layer.history for layer in self.layers if layer.reach is not None]
        if len(reaches) < len(self.layers):
            return features
        unseen = min(len(features), len(features) + upcoming - max(reaches))
        if unseen <= 0:
            return features
        self.position += unseen
        for layer in self.layers:
            layer.length = 0
        return features[unseen:]

    @property
    def arrays(self) -> list[mx.array]:
        return [buffer for layer in self.layers for buffer in layer.buffers]
