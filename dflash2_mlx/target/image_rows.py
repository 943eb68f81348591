"""Images in the target's passes: stand-ins for its embedding and its RoPE."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import numpy as np

from ..kernels.row_rope import RowRope
from .attention import rotates_by_position


@dataclass(frozen=True)
class ImageRows:
    """How one chunk of a prompt differs from plain text."""

    features: dict[int, mx.array]  # `[rows, hidden]`, by the chunk's row at which they begin
    positions: np.ndarray | None = None  # [3, all rows] as (t, y, x); None for plain positions
    sections: tuple[int, ...] = ()  # how many of RoPE's pairs follow each of those axes

    def stand_in(self, embedding: Any, module: Any) -> Any:
        """What replaces `module` in this chunk's view of the model. Often it is the module."""
        if module is embedding:
            return _SplicedEmbedding(module, self.features)
        if self.positions is None or not rotates_by_position(module):
            return module
        if not self.features:  # text after an image: only its start has moved
            start = int(self.positions[0, 0])
            return lambda x, offset: module(x, offset=start)
        return _grid_rope(module, mx.array(self.positions), self.sections)


class _SplicedEmbedding:
    def __init__(self, embedding: Any, features: dict[int, mx.array]) -> None:
        self._embedding, self._features = embedding, features

    def __call__(self, tokens: mx.array) -> mx.array:
        rows = self._embedding(tokens)
        for start, features in self._features.items():
            rows[0, start : start + len(features)] = features
        return rows

    def __getattr__(self, name: str) -> Any:
        return getattr(self._embedding, name)


def _grid_rope(
    rope: Any, positions: mx.array, sections: tuple[int, ...]
) -> Callable[..., mx.array]:
    """Runs the model's own RoPE once for each axis, and takes each channel from its axis."""
    pairs = np.arange(rope.dims // 2)
    axes = pairs % 3  # interleaved, until the pairs of y or of x run out
    axes[pairs >= 3 * np.array(sections)[axes]] = 0

    def rotate(x: mx.array, offset: Any) -> mx.array:
        # Pair j is the channels j and j + dims / 2. Those past `dims` do not turn.
        of_channel = np.pad(np.tile(axes, 2), (0, x.shape[-1] - rope.dims))
        by_t, by_y, by_x = (RowRope(rope)(x, positions[axis]) for axis in range(3))
        is_y, is_x = mx.array(of_channel == 1), mx.array(of_channel == 2)
        return mx.where(is_y, by_y, mx.where(is_x, by_x, by_t))

    return rotate
