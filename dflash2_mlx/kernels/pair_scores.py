"""The selector's score S[row, predecessor, candidate] for the whole lattice, in float32.

logits, candidates        [rows, k], from `top_k`
anchor                    [1] uint32, which stands for every predecessor of row 0
hidden                    [rows, rank], after `hidden_projection`
predecessors, successors  [vocab, rank], the codebooks
multiplier, cap           [1] float32. Both keep the order of a row, so they are applied
                          here, to k logits, and not to the vocabulary. A cap of 0 is none.
"""

import mlx.core as mx

from .launch import SIMD_WIDTH, metal_kernel


def pair_scores(
    logits: mx.array,
    candidates: mx.array,
    anchor: mx.array,
    hidden: mx.array,
    predecessors: mx.array,
    successors: mx.array,
    multiplier: mx.array,
    cap: mx.array,
) -> mx.array:
    rows, k = candidates.shape
    names = "logits candidates anchor hidden predecessors successors multiplier cap"
    (scores,) = metal_kernel("pair_scores", names, "scores")(
        inputs=[logits, candidates, anchor, hidden, predecessors, successors, multiplier, cap],
        template=[("K", k), ("RANK", hidden.shape[1])],
        grid=(SIMD_WIDTH, k * k, rows),
        threadgroup=(SIMD_WIDTH, 1, 1),
        output_shapes=[(rows, k, k)],
        output_dtypes=[mx.float32],
    )
    return scores


def pair_scores_twin(
    logits: mx.array,
    candidates: mx.array,
    anchor: mx.array,
    hidden: mx.array,
    predecessors: mx.array,
    successors: mx.array,
    multiplier: mx.array,
    cap: mx.array,
) -> mx.array:
    before = mx.concatenate([mx.broadcast_to(anchor, candidates[:1].shape), candidates[:-1]])
    gated = predecessors[before].astype(mx.float32) * hidden[:, None]
    affinity = (gated[:, :, None] * successors[candidates][:, None]).sum(axis=-1)
    logits = logits * multiplier
    logits = mx.where(cap > 0, cap * mx.tanh(logits / cap), logits)
    return logits[:, None] + affinity
