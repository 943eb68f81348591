"""RoPE for the rows of a tree or of several sequences, in a target or a drafter."""

from typing import Any

import mlx.core as mx


class RowRope:
    """RoPE with a position for each row.

    MLX takes an offset for each sequence of a batch, so each row becomes a sequence.
    """

    def __init__(self, rope: Any) -> None:
        self._rope = rope

    def __call__(self, x: mx.array, offset: mx.array) -> mx.array:
        return self._rope(x.swapaxes(0, 2), offset=offset).swapaxes(0, 2)
