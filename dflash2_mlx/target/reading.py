"""The pass over a prompt's chunk, within the memory that the chunk is given."""

import sys
from functools import cache, partial
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_map
from mlx_lm.models.base import scaled_dot_product_attention
from mlx_lm.models.cache import make_prompt_cache
from mlx_lm.models.gated_delta import compute_g, gated_delta_update

from ..kernels import chunk_routes
from ..kernels.chunk_routes import Packing
from ..kernels.examples import AttentionShapes
from ..kernels.gated_delta import DeltaShapes
from .delta import is_gated_delta
from .image_rows import ImageRows
from .mamba import is_mamba, paced
from .pacing import Pacer
from .parts import view_of
from .stand_ins import makes_call, rebound, standing_in

_ATTENTION, _DELTA = "scaled_dot_product_attention", "gated_delta_update"
ROW_TILE = 32  # on Metal, a part of a tile of rows costs as much as a whole one
# This many rows always attend together, as those of a tree must.
LEAST_SCORE_ROWS = 64
# With room for the scores of this many rows, MLX's own choice of attention serves.
_AMPLE_ROWS = 512
_EXACT_SCORE_BYTES = 2**26  # no more than a chunk is given where memory is short
# A smaller matrix, such as a gate or a router, is not what was timed.
_SHARE_TO_UNPACK = 1 / 32


class Chunk(NamedTuple):
    """How much of a prompt one pass may read, and in how much memory."""

    rows: int
    score_bytes: int = sys.maxsize  # of attention, in one call
    may_unpack: bool = True  # whether two layers' weights fit in memory unpacked
    # Whether its bits must depend on its tokens and position alone, so on neither limit above.
    exact: bool = False


class Reader:
    """Reads one model's chunks, in the ways that are fastest on this device."""

    def __init__(self, model: nn.Module, embedding: Any) -> None:
        self._model, self._embedding = model, embedding
        self._indices = {id(layer): index for index, layer in enumerate(model.layers)}
        self._can_fuse = cache(chunk_routes.can_fuse)
        self._rows_to_chunk = cache(chunk_routes.rows_to_chunk)
        self._rows_to_unpack = cache(chunk_routes.rows_to_unpack)
        self._unpackable = unpackable(model)
        # A pass that never runs gives these caches their shapes. Each layer's ways are chosen in
        # it too, so that nothing is timed while a chunk runs.
        self.shaped_entries = entries = make_prompt_cache(model)
        self.read(mx.array([0]), entries, Chunk(1), None, Pacer(entries, is_lazy=True))

    def read(
        self, tokens: mx.array, entries: list, chunk: Chunk, images: ImageRows | None, pacer: Pacer
    ) -> None:
        """Updates the caches `entries`. Each layer runs through `pacer`."""
        if chunk.exact:  # it takes no way that was chosen by memory or by timing
            chunk = chunk._replace(score_bytes=_EXACT_SCORE_BYTES, may_unpack=False)
        attend = partial(self._attend, chunk.score_bytes, pacer)

        def replace(original: Any, module: Any) -> Any:
            if id(original) in self._indices:
                index = self._indices[id(original)]
                return standing_in(module, partial(pacer.run_layer, index, module))
            if calls_attention(module):
                return _calling(module, _ATTENTION, attend)
            if is_gated_delta(module) and makes_call(type(module), _DELTA, gated_delta_update):
                return module if chunk.exact else _calling(module, _DELTA, self._update_delta)
            if is_mamba(module):
                return paced(module, pacer)
            if chunk.may_unpack and (packing := self._unpackable.get(id(module))):
                least = self._rows_to_unpack(packing)
                if least and len(tokens) >= least:
                    return standing_in(module, partial(_unpacked_linear, module))
            return images.stand_in(self._embedding, module) if images else module

        view_of(self._model, replace)(tokens[None], cache=entries)

    def _attend(
        self,
        score_bytes: int,
        pacer: Pacer,
        queries: mx.array,
        keys: Any,
        values: Any,
        cache: Any,
        scale: float,
        mask: Any,
        sinks: mx.array | None = None,
    ) -> mx.array:
        """mlx-lm's attention. If its scores would not fit, it is fused or takes rows in turns."""
        _, heads, rows, width = queries.shape
        is_plain = isinstance(keys, mx.array)  # and not quantized
        _, kv_heads, length, _ = (keys if is_plain else keys[0]).shape
        is_usual = is_plain and keys.shape == values.shape and keys.dtype == queries.dtype
        can_fuse = is_usual and self._can_fuse(AttentionShapes(heads, kv_heads, width, keys.dtype))
        fit = score_bytes // (length * bytes_per_score(heads, queries.dtype))
        if rows <= max(fit, LEAST_SCORE_ROWS):
            return scaled_dot_product_attention(queries, keys, values, cache, scale, mask, sinks)
        if can_fuse and fit < _AMPLE_ROWS:
            options = {"scale": scale, "mask": mask, "sinks": sinks}
            return chunk_routes.fused_attention(queries, keys, values, **options)

        step, parts = max(fit - fit % ROW_TILE, LEAST_SCORE_ROWS), []
        for start in range(0, rows, step):
            q, k, v, own_mask = _for_rows(
                start, min(start + step, rows), queries, keys, values, mask
            )
            parts.append(scaled_dot_product_attention(q, k, v, cache, scale, own_mask, sinks))
            pacer.start(parts[-1])
        return mx.concatenate(parts, axis=2)

    def _update_delta(self, *args: Any, **options: Any) -> tuple[mx.array, mx.array]:
        q, k, v, a, b, a_log, dt_bias, state, mask = args
        (_, rows, key_heads, key_width), (_, _, heads, width) = k.shape, v.shape
        shapes = DeltaShapes(key_heads, key_width, heads, width, q.dtype)
        least = self._rows_to_chunk(shapes)
        if not least or rows < least or mask is not None:
            return gated_delta_update(*args, **options)
        state = mx.zeros(shapes.state) if state is None else state
        g = compute_g(a_log, a, dt_bias)
        return chunk_routes.chunked_delta(q, k, v, g, mx.sigmoid(b), state)


def bytes_per_score(heads: int, dtype: mx.Dtype) -> int:
    """For one row and one key: each query head's score, and the mask's byte."""
    return heads * dtype.size + 1


def calls_attention(module: Any) -> bool:
    """Whether this is an attention layer whose scores a chunk can limit."""
    return makes_call(type(module), _ATTENTION, scaled_dot_product_attention)


def unpackable(model: nn.Module) -> dict[int, Packing]:
    """By its `id`, each matrix that may be unpacked, with the largest one that is packed alike.
    That one is timed for them all: unpacking costs any large matrix the same share."""
    own = {
        id(module): packing_of(module)
        for layer in model.layers
        for module in layer.modules()
        if type(module) is nn.QuantizedLinear and module.mode == "affine"
    }

    def size(packing: Packing) -> int:
        return packing.outputs * packing.inputs

    def format_of(packing: Packing) -> Packing:
        return packing._replace(outputs=0, inputs=0)

    by_size = sorted(own.values(), key=lambda each: (size(each), each.outputs))
    largest = {format_of(each): each for each in by_size}
    return {
        key: largest[format_of(each)]
        for key, each in own.items()
        if size(each) >= _SHARE_TO_UNPACK * size(by_size[-1])
    }


def packing_of(linear: nn.QuantizedLinear) -> Packing:
    outputs, groups = linear.scales.shape
    group_size = linear.group_size
    return Packing(outputs, groups * group_size, group_size, linear.bits, linear.scales.dtype)


def _calling(layer: nn.Module, name: str, function: Any) -> nn.Module:
    return standing_in(layer, partial(rebound(type(layer), name, function), layer))


def _unpacked_linear(linear: nn.QuantizedLinear, x: mx.array) -> mx.array:
    packed = linear.weight, linear.scales, linear.biases
    y = chunk_routes.unpacked_product(x, *packed, group_size=linear.group_size, bits=linear.bits)
    return y + linear.bias if "bias" in linear else y


def _for_rows(start: int, stop: int, queries: mx.array, keys: Any, values: Any, mask: Any) -> tuple:
    """The queries, keys, values and mask of some of a chunk's rows."""
    rows = queries.shape[2]
    if isinstance(mask, str):  # "causal", which puts the last row at the last key
        keys, values = tree_map(lambda x: x[:, :, : x.shape[2] - rows + stop], (keys, values))
    elif mask is not None and mask.ndim > 1 and mask.shape[-2] == rows:
        mask = mask[..., start:stop, :]
    return queries[:, :, start:stop], keys, values, mask
