"""Looking inside a model without changing it: the parts that a drafter borrows, and views."""

import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.switch_layers import SwitchGLU, SwitchMLP

from ..errors import DFlashError
from ..kernels.launch import on_metal

_EMBEDDING_NAMES = ("embed_tokens", "tok_embeddings", "wte", "word_embeddings", "embed_in")
_HEAD_NAMES = ("lm_head", "output", "embed_out")
# OpenBLAS takes about a third longer for 7 rows than for 8.
_BLAS_TILE = 4

# From a module to what stands in for it, which is often the module itself.
Adapt = Callable[[Any], Any]


@dataclass(frozen=True)
class TargetParts:
    embed: Callable[[mx.array], mx.array]  # raw rows, without the scale
    embedding_scale: float
    head: Callable[[mx.array], mx.array]  # bare: no multiplier, no soft cap
    final_norm: Callable[[mx.array], mx.array] | None  # before the head, if it has a usual name
    head_tile: int  # the head is fastest on a multiple of this many rows
    dtype: mx.Dtype
    logits_dtype: mx.Dtype
    hidden_size: int
    vocab_size: int
    layers: int

    def logits(self, hidden: mx.array) -> mx.array:
        """The head's output: `[rows, hidden]` to `[rows, vocab]`."""
        # In the head's own type, or MLX would promote all its weights on every call.
        hidden = hidden.astype(self.dtype)
        if spare := -len(hidden) % self.head_tile:
            return self.head(mx.pad(hidden, [(0, spare), (0, 0)]))[:-spare]
        return self.head(hidden)


def find_parts(model: nn.Module) -> TargetParts:
    if not isinstance(model, nn.Module) or not hasattr(model, "layers"):
        raise DFlashError(
            f"model must be what `load` or `mlx_lm.load` returned, not a {type(model).__name__}."
        )
    trunk = list(_outside_layers(model))
    embeddings = _named(trunk, _EMBEDDING_NAMES) or [
        (owner, module) for owner, _, module in trunk if is_embedding(module)
    ]
    if not embeddings:
        raise DFlashError(
            f"{model_name(model)} has no token embedding that we can find. Run it with mlx-lm."
        )
    owner, embed = embeddings[0]
    heads = _named(trunk, _HEAD_NAMES)
    head = heads[0][1] if heads else embed.as_linear

    # Never evaluated: the graph alone tells shapes and types, of quantized layers too.
    row = embed(mx.array([[0]]))
    logits = head(row)
    return TargetParts(
        embed=embed,
        embedding_scale=float(getattr(owner, "embed_scale", 1.0)),
        head=head,
        final_norm=owner.get("norm", owner.get("norm_f")),
        head_tile=_BLAS_TILE if _runs_on_blas(heads[0][1] if heads else embed) else 1,
        dtype=row.dtype,
        logits_dtype=logits.dtype,
        hidden_size=row.shape[-1],
        vocab_size=logits.shape[-1],
        layers=len(model.layers),
    )


def view_of(node: Any, replace: Callable[[Any, Any], Any]) -> Any:
    """A model, or a part of one, in which `replace(original, view)` stands for each module.

    Only the modules and lists on the way to a replaced one are copied. All arrays are shared.
    """
    if not isinstance(node, dict | list):
        return node
    view = node
    for key, child in node.items() if isinstance(node, dict) else enumerate(node):
        if (child_view := view_of(child, replace)) is not child:
            view = copy.copy(node) if view is node else view
            view[key] = child_view
    return replace(node, view)


def is_experts(module: nn.Module) -> bool:
    return isinstance(module, SwitchGLU | SwitchMLP)


def is_embedding(module: nn.Module) -> bool:
    return hasattr(module, "as_linear")


def is_matrix(module: nn.Module) -> bool:
    return "weight" in module and module.weight.ndim == 2 and not is_embedding(module)


def model_name(model: nn.Module) -> str:
    return f"the {getattr(model, 'model_type', type(model).__module__)} model"


def _runs_on_blas(head: nn.Module) -> bool:
    return not on_metal() and "weight" in head and head.weight.dtype == mx.float32


def _outside_layers(owner: nn.Module) -> Iterator[tuple[nn.Module, str, Any]]:
    """(owner, name, module) for each module that is not in a list."""
    for name, module in owner.items():
        if isinstance(module, nn.Module):
            yield owner, name, module
            yield from _outside_layers(module)


def _named(
    trunk: list[tuple[nn.Module, str, Any]], names: tuple[str, ...]
) -> list[tuple[Any, Any]]:
    return [(owner, module) for wanted in names for owner, name, module in trunk if name == wanted]
