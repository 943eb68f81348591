"""Attention layers whose blocks take the fastest way, in place of MLX's one call."""

import copy
from collections.abc import Callable
from functools import cache
from types import FunctionType
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.base import scaled_dot_product_attention
from mlx_lm.models.cache import KVCache

from ..kernels.attention_routes import LEAST_CONTEXT, choose_routes
from ..kernels.examples import AttentionShapes
from .image_rows import ShiftedKV
from .tree_attention import TreeKV

_FUNCTION = "scaled_dot_product_attention"


def routed(module: Any) -> Any:
    """A copy of `module` that calls `_attend` where it called mlx-lm's attention.

    Any other module comes back as it is.
    """
    subclass = isinstance(module, nn.Module) and _routed_class(type(module))
    if not subclass:
        return module
    replica = copy.copy(module)
    object.__setattr__(replica, "__class__", subclass)
    return replica


@cache
def _routed_class(layer: type) -> type | None:
    """A subclass with the layer's own code, in which that one global name means another function.

    So mlx-lm's class and module stay as they are, and no family's layer is written out again.
    """
    call = vars(layer).get("__call__")
    if not isinstance(call, FunctionType) or _FUNCTION not in call.__code__.co_names:
        return None
    if call.__globals__.get(_FUNCTION) is not scaled_dot_product_attention:
        return None
    names = call.__globals__ | {_FUNCTION: _attend}
    own = FunctionType(call.__code__, names, call.__name__, call.__defaults__, call.__closure__)
    own.__kwdefaults__ = call.__kwdefaults__
    return type(layer.__name__, (layer,), {"__call__": own})


def _attend(
    queries: mx.array,
    keys: Any,
    values: Any,
    cache: Any,
    scale: float,
    mask: Any,
    sinks: mx.array | None = None,
) -> mx.array:
    is_covered = sinks is None and _sees_all_the_context(cache, mask)
    if is_covered and (way := _way(queries, keys, values, isinstance(mask, mx.array))):
        return way(queries, keys, values, scale, mask)
    return scaled_dot_product_attention(queries, keys, values, cache, scale, mask, sinks)


def _sees_all_the_context(cache: Any, mask: Any) -> bool:
    """Whether this is a block over a plain KV cache, with no window and no mask of the model's."""
    if isinstance(cache, ShiftedKV):
        cache = cache.unshifted
    if isinstance(cache, TreeKV):
        return cache.is_unwindowed(mask)
    return type(cache) is KVCache and isinstance(mask, str)


def _way(
    queries: mx.array, keys: mx.array, values: mx.array, branches: bool
) -> Callable[..., mx.array] | None:
    _, heads, rows, width = queries.shape
    if keys.shape != values.shape or not queries.dtype == keys.dtype == values.dtype:
        return None
    # Chosen before the context is looked at, so that the probe's short passes do it at load.
    routes = choose_routes(AttentionShapes(heads, keys.shape[1], width, queries.dtype))
    return routes.way(rows, branches) if keys.shape[2] - rows >= LEAST_CONTEXT else None
