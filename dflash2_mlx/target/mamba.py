"""Mamba2 layers: over a cycle's rows, and over a prompt's chunk.

In a cycle they take the gated delta's kernels, with C, B and x as q, k and v, and the time step as
the strength of the write. A chunk is left to mlx-lm's scan.
"""

import copy
from functools import partial
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np
from mlx_lm.models.granitemoehybrid import GraniteMoeHybridMamba2Mixer
from mlx_lm.models.mamba2 import Mamba2Block
from mlx_lm.models.nemotron_h import NemotronHMamba2Mixer
from mlx_lm.models.ssm import compute_dt

from ..kernels.gated_delta import ChooseDelta, MambaShapes, convolved
from .pacing import Pacer
from .recurrent import RecurrentBlock, earlier_inputs, recur, scan_forests
from .rows import PackedCache

SCAN_ROWS = 256  # mlx-lm's scan takes a chunk in pieces of this many rows
# The float32 arrays of a piece that have, for each head: a number for each pair of rows; the head's
# width for each row; the state's width for each row; a whole state.
_OF_PAIRS, _OF_HEAD_WIDTH, _OF_STATE_WIDTH, _STATES = 7, 7, 2, 3


def is_mamba(module: Any) -> bool:
    return isinstance(module, NemotronHMamba2Mixer | GraniteMoeHybridMamba2Mixer | Mamba2Block)


class MambaLayer:
    """Stands in for mlx-lm's layer, which still takes a lone sequence's plain step."""

    def __init__(self, layer: Any, choose_kernels: ChooseDelta) -> None:
        self._layer, self._kernels = layer, choose_kernels
        inner, keys = layer.intermediate_size, layer.n_groups * layer.ssm_state_size
        x, b, c = np.split(np.arange(layer.conv_dim, dtype=np.uint32), [inner, inner + keys])
        self._as_qkv = mx.array(np.concatenate([c, b, x]))

    def __call__(self, x: mx.array, mask: Any, cache: Any) -> mx.array:
        """`x` is `[1, all rows, hidden]`."""
        layer, inner = self._layer, self._layer.intermediate_size
        if not isinstance(cache, RecurrentBlock | PackedCache):
            return layer(x, mask, cache)
        gate, inputs, dt = mx.split(layer.in_proj(x), [inner, inner + layer.conv_dim], axis=-1)
        step = compute_dt(dt, layer.dt_bias, layer.time_step_limit)
        out = scan_forests(self._scan, cache, inputs, _decay(layer.A_log, step), step)
        return layer.out_proj(layer.norm(out.flatten(2), gate))

    def _scan(
        self, blocks: list[RecurrentBlock], inputs: mx.array, decay: mx.array, step: mx.array
    ) -> mx.array:
        """The convolution and the recurrence over one forest: `[1, rows, heads, width]`."""
        layer = self._layer
        shapes = MambaShapes(
            *(layer.n_groups, layer.ssm_state_size, layer.num_heads, layer.head_dim),
            dtype=mx.result_type(inputs, layer.conv1d.weight),
            taps=layer.conv_kernel_size,
        )
        earlier = earlier_inputs(blocks, shapes, inputs.dtype)
        xbc, joined = convolved(layer.conv1d, inputs, earlier, blocks[0].forest)
        mixed = mx.take(xbc, self._as_qkv, axis=1)
        answers = recur(self._kernels(shapes), shapes, blocks, mixed, decay, step, joined)
        x = mx.unflatten(xbc[:, : layer.intermediate_size], 1, (shapes.heads, shapes.width))
        return _with_skip(answers, x, layer.D[:, None])


@partial(mx.compile, shapeless=True)
def _decay(a_log: mx.array, step: mx.array) -> mx.array:
    return mx.exp(-mx.exp(a_log.astype(mx.float32)) * step)


@partial(mx.compile, shapeless=True)
def _with_skip(answers: mx.array, x: mx.array, gain: mx.array) -> mx.array:
    return (answers + x.astype(mx.float32) * gain).astype(answers.dtype)


def paced(layer: Any, pacer: Pacer) -> Any:
    """A copy of the layer for a prompt's chunk, which queues two pieces of its scan at a time."""

    def scan(x: mx.array, b: mx.array, c: mx.array, dt: mx.array, cache: Any, mask: Any) -> Any:
        cache[0] = mx.contiguous(cache[0])  # mlx-lm's slice keeps the whole chunk's inputs alive
        pieces = []
        for start in range(0, x.shape[1], SCAN_ROWS):
            rows = slice(start, start + SCAN_ROWS)
            own_mask = None if mask is None else mask[:, rows]
            pieces.append(layer._ssm(*(each[:, rows] for each in (x, b, c, dt)), cache, own_mask))
            pacer.start(pieces[-1])
        return mx.concatenate(pieces, axis=1)

    replica = copy.copy(layer)
    vars(replica)["_ssm"] = scan
    return replica


class ScanSize(NamedTuple):
    """The memory of one piece of mlx-lm's scan."""

    per_pair: int = 0  # of rows
    per_row: int = 0
    fixed: int = 0

    @classmethod
    def of(cls, layer: Any) -> "ScanSize":
        heads, width, state_width = layer.num_heads, layer.head_dim, layer.ssm_state_size
        per_row = _OF_HEAD_WIDTH * width + _OF_STATE_WIDTH * state_width
        numbers = _OF_PAIRS, per_row, _STATES * width * state_width
        return cls(*(heads * each * mx.float32.size for each in numbers))

    def bytes_for(self, chunk_rows: int) -> int:
        rows = min(chunk_rows, SCAN_ROWS)
        return self.fixed + rows * (self.per_row + rows * self.per_pair)
