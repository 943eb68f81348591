"""The walk: at each row the successor with the highest `score / temperature + noise`.

Gumbel noise makes that a draw from q; zeros make it greedy. A tie goes to the first candidate.

    scores             [rows, k, k], from `pair_scores`
    candidates, noise  [rows, k]
    temperatures       [rows] float32, above 0

Gives the path, `[rows]` uint32, and q, `[rows, k]`: the softmax that each step chose from.

Several blocks may lie end to end. The first row of each scores alike after every predecessor, so
one path through all rows holds each block's own.
"""

import mlx.core as mx

from .launch import SIMD_WIDTH, metal_kernel

# One lane for each candidate.
MAX_CANDIDATES = SIMD_WIDTH


def walk(
    scores: mx.array, candidates: mx.array, noise: mx.array, temperatures: mx.array
) -> tuple[mx.array, mx.array]:
    rows, k = candidates.shape
    if k > MAX_CANDIDATES:
        raise ValueError(f"the walk kernel takes at most {MAX_CANDIDATES} candidates, not {k}")
    path, q = metal_kernel("walk", "scores candidates noise temperatures", "path q")(
        inputs=[scores, candidates, noise, temperatures],
        template=[("K", k)],
        grid=(SIMD_WIDTH, 1, 1),
        threadgroup=(SIMD_WIDTH, 1, 1),
        output_shapes=[(rows,), (rows, k)],
        output_dtypes=[mx.uint32, mx.float32],
    )
    return path, q


def walk_twin(
    scores: mx.array, candidates: mx.array, noise: mx.array, temperatures: mx.array
) -> tuple[mx.array, mx.array]:
    scores = scores / temperatures[:, None, None]
    successor = mx.argmax(scores + noise[:, None], axis=-1)  # [rows, predecessor]
    steps = [mx.zeros((1,), mx.uint32)]
    for row in successor:
        steps.append(row[steps[-1]])
    visited = mx.stack(steps)  # [1 + rows, 1]
    path = mx.take_along_axis(candidates, visited[1:], axis=1)[:, 0]
    offered = mx.take_along_axis(scores, visited[:-1, None], axis=1)[:, 0]
    return path, mx.softmax(offered, axis=-1)
