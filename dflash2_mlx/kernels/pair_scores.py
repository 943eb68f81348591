"""The selector's score S[row, predecessor, candidate] for the whole lattice, in float32.

logits, candidates        [rows, k], from `top_k`
anchors                   [rows] int32. Blocks lie end to end. The first row of each has its
                          anchor, which stands for every predecessor; the others have NO_ANCHOR.
hidden                    [rows, rank], after `hidden_projection`
predecessors, successors  [vocab, rank], the codebooks
multiplier, cap           [1] float32. Both keep the order of a row, so they are applied
                          here, to k logits, and not to the vocabulary. A cap of 0 is none.
"""

import mlx.core as mx

from .launch import SIMD_WIDTH, metal_kernel

NO_ANCHOR = -1


def pair_scores(
    logits: mx.array,
    candidates: mx.array,
    anchors: mx.array,
    hidden: mx.array,
    predecessors: mx.array,
    successors: mx.array,
    multiplier: mx.array,
    cap: mx.array,
) -> mx.array:
    rows, k = candidates.shape
    names = "logits candidates anchors hidden predecessors successors multiplier cap"
    (scores,) = metal_kernel("pair_scores", names, "scores")(
        inputs=[logits, candidates, anchors, hidden, predecessors, successors, multiplier, cap],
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
    anchors: mx.array,
    hidden: mx.array,
    predecessors: mx.array,
    successors: mx.array,
    multiplier: mx.array,
    cap: mx.array,
) -> mx.array:
    above = mx.concatenate([candidates[:1], candidates[:-1]])
    before = mx.where(anchors[:, None] == NO_ANCHOR, above, anchors[:, None])
    gated = predecessors[before].astype(mx.float32) * hidden[:, None]
    affinity = (gated[:, :, None] * successors[candidates][:, None]).sum(axis=-1)
    logits = logits * multiplier
    # Never divided by 0: a branch that is not taken still has a part in the gradient.
    logits = mx.where(cap > 0, cap * mx.tanh(logits / mx.maximum(cap, 1e-6)), logits)
    return logits[:, None] + affinity
