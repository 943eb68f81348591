"""Arguments on which a kernel and its twin must agree, whatever the GPU's rounding."""

from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import numpy as np

# The codebooks' height is no part of the compiled kernel, so short ones check as much.
_CODEBOOK_ROWS = 512


@dataclass(frozen=True)
class Shapes:
    rows: int
    width: int
    taps: int
    group: int
    vocab: int
    top_k: int
    rank: int
    dtype: mx.Dtype
    logits_dtype: mx.Dtype


def examples(shapes: Shapes) -> dict[str, list[tuple[Any, ...]]]:
    """Argument lists by kernel name. They draw nothing from the caller's random state."""
    random = np.random.default_rng(0)
    rows, width, k = shapes.rows, shapes.width, shapes.top_k

    def normal(*shape: int, dtype: mx.Dtype = shapes.dtype) -> mx.array:
        return mx.array(random.standard_normal(shape, np.float32)).astype(dtype)

    # Whole numbers far above the rest: exact in 16 bits, so the winners never tie.
    logits = random.uniform(-8, 0, (rows, shapes.vocab)).astype(np.float32)
    for row in logits:
        row[random.choice(shapes.vocab, k, replace=False)] = np.arange(1, k + 1)

    candidates = mx.array(random.integers(_CODEBOOK_ROWS, size=(rows, k), dtype=np.uint32))
    lattice = (normal(rows, k, dtype=mx.float32), candidates, mx.array([3], mx.uint32))
    selector = [normal(height, shapes.rank) for height in (rows, _CODEBOOK_ROWS, _CODEBOOK_ROWS)]
    scores, noise = normal(rows, k, k, dtype=mx.float32), normal(rows, k, dtype=mx.float32)

    calls: dict[str, list[tuple[Any, ...]]] = {
        "top_k": [(mx.array(logits).astype(shapes.logits_dtype), k)],
        "walk": [(scores, candidates, noise, mx.array([0.5]))],
    }
    if shapes.taps:  # DFlash 1 needs neither of these
        u, base = normal(rows, width), normal(2, shapes.taps, width)
        dynamic = normal(rows, 2 * shapes.taps * width // shapes.group)
        calls["convolve"] = [(u, dynamic, base), (u, dynamic, base, normal(rows, width))]
        caps = [mx.array([cap]) for cap in (0.0, 2.0)]
        calls["pair_scores"] = [(*lattice, *selector, mx.array([0.5]), cap) for cap in caps]
    mx.eval(calls)
    return calls
