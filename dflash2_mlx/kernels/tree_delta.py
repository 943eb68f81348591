"""The gated delta rule over a tree: each row continues from the state that its parent left.

q, k       [rows, key heads, key width], normalised
v, result  [rows, heads, width]
g, beta    [rows, heads], the decay and the strength of the write
state      [1, heads, width, key width], before row 0; it is only read
parents    [rows] int32, made on the host; each is below its own row, and the first is -1
"""

import mlx.core as mx
import numpy as np

from .launch import SIMD_WIDTH, metal_kernel

# Each lane remembers two rows.
MAX_ROWS = 2 * SIMD_WIDTH
_CHANNELS_PER_GROUP = 4


def tree_delta(
    q: mx.array,
    k: mx.array,
    v: mx.array,
    g: mx.array,
    beta: mx.array,
    state: mx.array,
    parents: mx.array,
) -> mx.array:
    rows, heads, width = v.shape
    if rows > MAX_ROWS:
        raise ValueError(f"the tree kernel takes at most {MAX_ROWS} rows, not {rows}")
    (out,) = metal_kernel("tree_delta", "q k v g beta state parents", "out")(
        inputs=[q, k, v, g, beta, state, parents],
        template=[
            ("T", q.dtype),
            ("KEY_HEADS", k.shape[1]),
            ("KEY_WIDTH", k.shape[2]),
            ("HEADS", heads),
            ("WIDTH", width),
        ],
        grid=(SIMD_WIDTH, width, heads),
        threadgroup=(SIMD_WIDTH, min(width, _CHANNELS_PER_GROUP), 1),
        output_shapes=[v.shape],
        output_dtypes=[q.dtype],
    )
    return out


def tree_delta_twin(
    q: mx.array,
    k: mx.array,
    v: mx.array,
    g: mx.array,
    beta: mx.array,
    state: mx.array,
    parents: mx.array,
) -> mx.array:
    """The same in plain ops. Its graph has the tree's shape, so it is never compiled."""
    rows, key_heads, key_width = k.shape
    # Everything becomes [key heads, heads of each, width, key width], or broadcasts to it.
    queries, keys = (x.astype(mx.float32)[:, :, None, None] for x in (q, k))
    values = v.reshape(rows, key_heads, -1, v.shape[2], 1)
    decays, strengths = (x.reshape(rows, key_heads, -1, 1, 1) for x in (g, beta))

    states = {-1: state.astype(mx.float32).reshape(*values.shape[1:-1], key_width)}
    answers = []
    for row, parent in enumerate(np.asarray(parents).tolist()):
        key, decayed = keys[row], states[parent] * decays[row]
        update = strengths[row] * (values[row] - (decayed * key).sum(-1, keepdims=True))
        states[row] = decayed + update * key
        answers.append((states[row] * queries[row]).sum(-1))
    return mx.stack(answers).reshape(v.shape).astype(q.dtype)
