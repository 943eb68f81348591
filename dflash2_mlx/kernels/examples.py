"""Arguments on which a kernel and its twin must agree, whatever the GPU's rounding."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from .pair_scores import NO_ANCHOR

# The codebooks' height is no part of the compiled kernel, so short ones check as much.
_CODEBOOK_ROWS = 512
# MLX passes a kernel's input of fewer elements in another address space.
_SMALL_INPUT = 8
# Rows that follow their parent, and rows that branch off at several depths.
_PARENTS = (-1, 0, 1, 0, 2, 3, 1, 4)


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


class DeltaShapes(NamedTuple):
    """The sizes of a target's gated-delta layer."""

    key_heads: int
    key_width: int
    heads: int
    width: int
    dtype: mx.Dtype
    taps: int = 4  # of its convolution

    @property
    def state(self) -> tuple[int, int, int, int]:
        return 1, self.heads, self.width, self.key_width


class AttentionShapes(NamedTuple):
    """The sizes of a target's attention layer."""

    heads: int
    kv_heads: int
    width: int
    dtype: mx.Dtype


def examples(shapes: Shapes) -> dict[str, list[tuple[Any, ...]]]:
    """Argument lists by kernel name. They draw nothing from the caller's random state.

    Some inputs have one number for each row. So fewer rows than `_SMALL_INPUT` are another build
    than more, and a cycle may have either.
    """
    calls = _examples_of(shapes.rows, shapes)
    other = _examples_of(_SMALL_INPUT if shapes.rows < _SMALL_INPUT else 2, shapes)
    return {name: calls[name] + other[name] for name in calls}


def _examples_of(rows: int, shapes: Shapes) -> dict[str, list[tuple[Any, ...]]]:
    random, width, k = np.random.default_rng(0), shapes.width, shapes.top_k

    def normal(*shape: int, dtype: mx.Dtype = shapes.dtype) -> mx.array:
        return mx.array(random.standard_normal(shape, np.float32)).astype(dtype)

    logits = _logits(random, rows, shapes.vocab, k)
    candidates = mx.array(random.integers(_CODEBOOK_ROWS, size=(rows, k), dtype=np.uint32))
    depths = np.arange(rows, dtype=np.int32) % (rows // 2 + 1)  # two blocks of unequal length
    anchors = mx.array(np.where(depths == 0, 3 + np.arange(rows), NO_ANCHOR), mx.int32)
    lattice = (normal(rows, k, dtype=mx.float32), candidates, anchors)
    selector = [normal(height, shapes.rank) for height in (rows, _CODEBOOK_ROWS, _CODEBOOK_ROWS)]
    scores, noise = normal(rows, k, k, dtype=mx.float32), normal(rows, k, dtype=mx.float32)

    calls: dict[str, list[tuple[Any, ...]]] = {
        "top_k": [(logits.astype(shapes.logits_dtype), k)],
        "walk": [(scores, candidates, noise, mx.linspace(0.5, 1, rows))],
    }
    if shapes.taps:  # only DFlash 2 needs these
        u, base = normal(rows, width), normal(2, shapes.taps, width)
        dynamic = normal(rows, 2 * shapes.taps * width // shapes.group)
        first_side = (u, dynamic, base, mx.array(depths))
        calls["convolve"] = [first_side, (*first_side, normal(rows, width))]
        caps = [mx.array([cap]) for cap in (0.0, 2.0)]
        calls["pair_scores"] = [(*lattice, *selector, mx.array([0.5]), cap) for cap in caps]
    mx.eval(calls)
    return calls


def top_k_examples(vocab: int, k: int, rows: int = 8) -> list[tuple[Any, ...]]:
    return [(_logits(np.random.default_rng(0), rows, vocab, k), k)]


def tree_delta_examples(
    shapes: DeltaShapes, parents: Sequence[int] = _PARENTS
) -> list[tuple[Any, ...]]:
    random, rows = np.random.default_rng(0), len(parents)
    q, k = random.standard_normal((2, rows, shapes.key_heads, shapes.key_width))
    q, k = (x / np.linalg.norm(x, axis=-1, keepdims=True) for x in (q, k))
    v = random.standard_normal((rows, shapes.heads, shapes.width))
    g, beta = random.uniform(0.5, 1, (2, rows, shapes.heads))
    state = random.standard_normal(shapes.state)

    call = [mx.array(x, shapes.dtype) for x in (q, k, v)]
    call += [mx.array(g, mx.float32), mx.array(beta, shapes.dtype), mx.array(state, mx.float32)]
    mx.eval(call)
    return [(*call, mx.array(list(parents), mx.int32))]


def keep_rows_examples(shapes: DeltaShapes, rows: int = 16) -> list[tuple[Any, ...]]:
    """Paths shorter and longer than the convolution's memory, and than MLX's constant inputs."""
    ((_, k, v, g, beta, state, _),) = tree_delta_examples(shapes, range(-1, rows - 1))
    size = (1, shapes.taps - 1 + rows, 2 * k[0].size + v[0].size)
    inputs = mx.array(np.random.default_rng(0).standard_normal(size), shapes.dtype)
    paths = [0, 3], [0, 1, 4, 6, 7], [0, *range(2, rows, 2), rows - 1]
    return [(k, v, g, beta, inputs, state, mx.array(path, mx.int32)) for path in paths]


def attention_examples(
    shapes: AttentionShapes, context: int, sizes: Sequence[int]
) -> dict[tuple[int, bool], tuple[Any, ...]]:
    """A call for each number of rows and whether they branch, all on slices of one cache."""
    heads, kv_heads, width, dtype = shapes

    def normal(seed: int, *shape: int) -> mx.array:
        return mx.random.normal(shape, key=mx.random.key(seed)).astype(dtype)

    buffers = [normal(seed, 1, kv_heads, context + max(sizes) + 1, width) for seed in (0, 1)]
    calls: dict[tuple[int, bool], tuple[Any, ...]] = {}
    for rows in sizes:
        keys, values = (buffer[:, :, : context + rows] for buffer in buffers)
        # Each query leans to one of the block's keys, or the context would drown a wrong mask.
        favourites = context + mx.arange(heads * rows).reshape(kv_heads, -1, 1) * 7 // 3 % rows
        leaning = mx.take_along_axis(keys[0], favourites, axis=1).reshape(1, heads, rows, width)
        queries = normal(rows, 1, rows, heads, width).swapaxes(1, 2) + 8 * width**-0.5 * leaning
        mask = np.ones((rows, context + rows), bool)
        mask[:, context:] = np.eye(rows)
        for row in range(1, rows):
            mask[row] |= mask[(row - 1) // 2]  # a binary tree
        calls[rows, False] = (queries, keys, values, width**-0.5, "causal")
        # A tree's RoPE leaves the heads of a row side by side.
        by_row = mx.contiguous(queries.swapaxes(1, 2)).swapaxes(1, 2)
        calls[rows, True] = (by_row, keys, values, width**-0.5, mx.array(mask))
    mx.eval(list(calls.values()))
    return calls


def _logits(random: np.random.Generator, rows: int, vocab: int, k: int) -> mx.array:
    # Whole numbers far above the rest: exact in 16 bits, so the winners never tie.
    logits = random.uniform(-8, 0, (rows, vocab)).astype(np.float32)
    for row in logits:
        row[random.choice(vocab, k, replace=False)] = np.arange(1, k + 1)
    return mx.array(logits)
