"""The collectives that shares use. Ranks pair them by their order alone, and MLX checks nothing."""

import json
from functools import cache
from typing import Any

import mlx.core as mx
import numpy as np


@cache
def _one_stream() -> mx.Stream:
    """Each thread has a default stream of its own. On this one, collectives keep their order even
    when threads take turns at the model."""
    return mx.new_thread_unsafe_stream(mx.cpu)


class Collectives:
    def __init__(self, group: mx.distributed.Group) -> None:
        self.rank, self.size, self._group = group.rank(), group.size(), group
        self._stream = _one_stream()

    def sum(self, x: mx.array) -> mx.array:
        return mx.distributed.all_sum(x, group=self._group, stream=self._stream)

    def sum_in_order(self, x: mx.array) -> mx.array:
        """Adds up by rank. In a ring's own sum, the order depends on a value's place in `x`."""
        first, *others = self._stacked(x)
        return sum(others, first)

    def send(self, x: mx.array, rank: int) -> mx.array:
        return mx.distributed.send(x, rank, group=self._group, stream=self._stream)

    def receive(self, shape: tuple[int, ...], dtype: mx.Dtype, rank: int) -> mx.array:
        return mx.distributed.recv(shape, dtype, rank, group=self._group, stream=self._stream)

    def gathered(self, value: Any) -> list[Any]:
        """Each rank's `value`, as JSON carries it."""
        text = json.dumps(value).encode()
        longest = np.array(self._stacked(mx.array([len(text)]))).max()
        texts = self._stacked(mx.array(np.frombuffer(text.ljust(longest), np.uint8)))
        return [json.loads(row.tobytes()) for row in np.array(texts)]

    def _stacked(self, x: mx.array) -> mx.array:
        return mx.distributed.all_gather(x[None], group=self._group, stream=self._stream)
