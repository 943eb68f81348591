"""Arguments on which a kernel and its twin must agree, whatever the GPU's rounding."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count
from operator import itemgetter
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np
from mlx.utils import tree_map

from .forest import Forest, Paths, chain_of
from .gated_delta import DeltaShapes
from .launch import SLOTS
from .pair_scores import NO_ANCHOR
from .sight import Quantization, Sight, Stored

# The codebooks' height is no part of the compiled kernel, so short ones check as much.
_CODEBOOK_ROWS = 512
# MLX passes a kernel's input of fewer elements in another address space.
_SMALL_INPUT = 8
# Rows that follow their parent, and rows that branch off at several depths.
_PARENTS = (-1, 0, 1, 0, 2, 3, 1, 4)
_WINDOW = 1024  # no part of a build, so any checks as much
# A lone sequence, and one in every slot: each of which is a build of its own.
_FORESTS = ([_PARENTS], [[-1], _PARENTS, chain_of(3), [-1, 0, 0], [-1], [-1, 0], [-1], [-1, 0]])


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


class AttentionShapes(NamedTuple):
    """The sizes of an attention layer."""

    heads: int
    kv_heads: int
    width: int
    dtype: mx.Dtype

    @property
    def group(self) -> int:
        """The heads that share a KV head."""
        return self.heads // self.kv_heads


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


def delta_examples(
    shapes: DeltaShapes, forests: Sequence[Sequence[Sequence[int]]] = _FORESTS
) -> dict[str, list[tuple[Any, ...]]]:
    """Argument lists for each kernel that such a layer takes, by its name: one for each forest."""
    seeds, remembered = count(), shapes.taps - 1
    of_beta = shapes.dtype if shapes.corrects else mx.float32  # Mamba2's time step

    def normal(*shape: int, dtype: mx.Dtype = shapes.dtype, scale: float = 1) -> mx.array:
        return (scale * mx.random.normal(shape, key=mx.random.key(next(seeds)))).astype(dtype)

    calls: dict[str, list[tuple[Any, ...]]] = defaultdict(list)
    for forest in map(Forest, forests):
        rows, sequences = forest.starts[-1], len(forest.rows)
        earlier = [normal(1, remembered, shapes.channels) for _ in range(sequences)]
        inputs, weight = normal(1, rows, shapes.channels), normal(shapes.channels, shapes.taps, 1)
        if shapes.corrects:
            # With a model's own scale, q would be too small for an error in it to show.
            calls["delta_inputs"].append((shapes, inputs, earlier, weight, 0.75, forest))

        mixed = normal(rows, shapes.channels, scale=shapes.key_width**-0.5)
        g = mx.sigmoid(1 + normal(1, rows, shapes.heads, dtype=mx.float32))
        by_row = shapes, mixed, g, mx.sigmoid(1 + normal(1, rows, shapes.heads, dtype=of_beta))
        states = [normal(*shapes.state, dtype=mx.float32) for _ in range(sequences)]
        calls["tree_delta"].append((*by_row, states, forest))

        # The third sequence keeps nothing yet, which leaves a slot unused.
        kept = {place: paths[-1] for place, paths in enumerate(forest.paths) if place != 2}
        joined, own = mx.concatenate([*earlier, inputs], 1), [states[place] for place in kept]
        calls["path_delta"].append((*by_row, joined, own, Paths(forest, kept)))
    mx.eval(calls)
    return calls


def binary_tree(rows: int) -> list[int]:
    return [(row - 1) // 2 for row in range(rows)]


def attention_examples(
    shapes: AttentionShapes, sights: Sequence[Sight], quantization: Quantization | None = None
) -> list[tuple[Any, ...]]:
    """A call for each sight. All their sequences are slices of one cache, each from another row."""
    heads, kv_heads, width, dtype = shapes

    def normal(seed: int, *shape: int) -> mx.array:
        return mx.random.normal(shape, key=mx.random.key(seed)).astype(dtype)

    capacity = max(max(sight.contexts) + max(sight.forest.rows) for sight in sights) + SLOTS
    buffers, calls = [normal(seed, 1, kv_heads, capacity, width) for seed in (0, 1)], []
    held = [mx.quantize(each, *quantization) for each in buffers] if quantization else buffers
    for sight in sights:
        stored, queries = [], []
        for first, (context, rows) in enumerate(
            zip(sight.contexts, sight.forest.rows, strict=True)
        ):
            own = itemgetter(np.s_[:, :, first : first + context + rows])
            keys = own(buffers[0])
            stored.append(
                Stored(tree_map(own, held[0]), tree_map(own, held[1]), held, first, quantization)
            )
            # Each query leans to a key that a mask may hide, or the rest would drown a wrong mask.
            favourites = mx.arange(heads * rows).reshape(kv_heads, -1, 1) * 7 // 3 % rows + context
            if sight.window and context >= sight.window:
                favourites[:, ::2] -= sight.window
            leaning = mx.take_along_axis(keys[0], favourites, axis=1).reshape(1, heads, rows, width)
            queries.append(normal(2 + first, 1, heads, rows, width) + 8 * width**-0.5 * leaning)
        # RoPE by rows leaves the heads of a row side by side.
        by_row = mx.contiguous(mx.concatenate(queries, axis=2).swapaxes(1, 2)).swapaxes(1, 2)
        calls.append((by_row, stored, width**-0.5, sight))
    mx.eval(calls)
    return calls


def drafters_attention_examples(shapes: AttentionShapes, rows: int) -> list[tuple[Any, ...]]:
    """Blocks that see themselves whole and a window of the context, and blocks that are causal."""
    forest = Forest([chain_of(rows), chain_of(2), chain_of(rows), chain_of(rows)])
    contexts = [_WINDOW, 5, _WINDOW // 2, _WINDOW]
    sights = [Sight(forest, contexts, _WINDOW, sees_whole_block=True), Sight(forest, contexts)]
    return attention_examples(shapes, sights)


def _logits(random: np.random.Generator, rows: int, vocab: int, k: int) -> mx.array:
    # Whole numbers far above the rest: exact in 16 bits, so the winners never tie.
    logits = random.uniform(-8, 0, (rows, vocab)).astype(np.float32)
    for row in logits:
        row[random.choice(vocab, k, replace=False)] = np.arange(1, k + 1)
    return mx.array(logits)
