"""What a gated-delta layer remembers after some rows of its last pass.

k        [rows, key heads, key width], normalised
v        [rows, heads, width]
g, beta  [rows, heads], the decay and the strength of the write
inputs   [1, taps - 1 + rows, channels]: the convolution's, from before the pass and then the rows'
state    [1, heads, width, key width] float32, before the pass
path     [kept rows] int32, in order

The result is the layer's cache: the convolution's last `taps - 1` inputs, and the state.
"""

import mlx.core as mx
from mlx_lm.models.gated_delta import gated_delta_kernel, gated_delta_ops

from .launch import SIMD_WIDTH, metal_kernel, on_metal

_CHANNELS_PER_GROUP = 4


def keep_rows(
    k: mx.array,
    v: mx.array,
    g: mx.array,
    beta: mx.array,
    inputs: mx.array,
    state: mx.array,
    path: mx.array,
) -> list[mx.array]:
    rows, heads, width = v.shape
    remembered = inputs.shape[1] - rows
    return metal_kernel("keep_rows", "k v g beta inputs state path", "last_inputs new_state")(
        inputs=[k, v, g, beta, inputs, state, path],
        template=[
            ("KEY_HEADS", k.shape[1]),
            ("KEY_WIDTH", k.shape[2]),
            ("HEADS", heads),
            ("WIDTH", width),
            ("REMEMBERED", remembered),
        ],
        grid=(SIMD_WIDTH, width, heads),
        threadgroup=(SIMD_WIDTH, min(width, _CHANNELS_PER_GROUP), 1),
        output_shapes=[(1, remembered, inputs.shape[2]), state.shape],
        output_dtypes=[inputs.dtype, mx.float32],
    )


def keep_rows_twin(
    k: mx.array,
    v: mx.array,
    g: mx.array,
    beta: mx.array,
    inputs: mx.array,
    state: mx.array,
    path: mx.array,
) -> list[mx.array]:
    remembered = inputs.shape[1] - len(k)
    latest = mx.concatenate([mx.arange(remembered), path + remembered])[len(path) :]
    k, v, g, beta = (x[path] for x in (k, v, g, beta))
    return [mx.take(inputs, latest, axis=1), chain_delta(k, k, v, g, beta, state)[1]]


def chain_delta(
    q: mx.array, k: mx.array, v: mx.array, g: mx.array, beta: mx.array, state: mx.array
) -> tuple[mx.array, mx.array]:
    """mlx-lm's gated delta rule over rows in order: `[1, rows, heads, width]`, and the state."""
    rule = gated_delta_kernel if on_metal() and k.shape[2] % SIMD_WIDTH == 0 else gated_delta_ops
    return rule(q[None], k[None], v[None], g[None], beta[None], state)
