"""A model whose products give a row the same bits, however many rows they get."""

import copy
from collections.abc import Callable
from functools import partial
from statistics import median_low
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten
from mlx_lm.models.cache import make_prompt_cache
from mlx_lm.tuner.lora import LoRALinear

from ..kernels.row_classes import (
    Product,
    RowClass,
    best_class,
    cancelling_examples,
    examples_for_experts,
    in_class,
    stored_class,
)
from .parts import is_embedding, is_experts, is_matrix, view_of
from .stand_ins import standing_in


class ExactProducts:
    """Finds the class of row counts for each shape and format of product in a model.

    Attributes:
        model: A view in which each product keeps to its class.
        classes: By a description of the product.
        least_rows: A shorter pass is filled up to this many, so that its products need not be.
    """

    def __init__(self, model: nn.Module) -> None:
        self.classes: dict[str, RowClass] = {}
        self.model = view_of(model, self._stand_in)
        # A pass that never runs, in which each product learns what it is given.
        self.model(mx.array([[0]]), cache=make_prompt_cache(model))
        # For one row, Metal has other kernels for RoPE and for sums, such as of a router's scores.
        self.least_rows = max(2, median_low(counts[0] for counts in self.classes.values()))

    def _stand_in(self, original: Any, view: Any) -> Any:
        if not isinstance(original, nn.Module):
            return view
        if is_experts(original):
            return standing_in(original, self._kept(original, original, _class_of_experts))
        if type(original) is LoRALinear:
            down, up = self._times(original.lora_a), self._times(original.lora_b)
            return standing_in(view, partial(_adapted, view, down, up))
        if is_embedding(original):
            replica = copy.copy(original)
            vars(replica)["as_linear"] = self._kept(original.as_linear, original, _class_of_tied)
            return replica
        if is_matrix(original):
            return standing_in(original, self._kept(original, original, _class_of_matrix))
        return view

    def _times(self, matrix: mx.array) -> Product:
        return self._kept(lambda x: x @ matrix, matrix, _class_of_factor)

    def _kept(self, product: Product, owner: Any, find: Callable[..., RowClass]) -> Product:
        """`product`, kept to the class that `find` gives for its weights' `owner`."""
        by_dtype: dict[mx.Dtype, RowClass] = {}

        def call(x: mx.array, *others: mx.array) -> Any:
            if x.dtype not in by_dtype:
                given = [(each.shape[-1], each.dtype) for each in (x, *others)]
                if (subject := f"{_outline(owner)} on {given}") not in self.classes:
                    self.classes[subject] = stored_class(subject, partial(find, owner, x, *others))
                by_dtype[x.dtype] = self.classes[subject]
            return in_class(by_dtype[x.dtype], product, x, *others)

        return call


def stray_matrix(node: Any, path: str = "") -> str | None:
    """The name of a matrix, if there is one, whose products `ExactProducts` would not see."""
    if isinstance(node, mx.array):
        return path if sum(size > 1 for size in node.shape) > 1 else None
    if isinstance(node, nn.Module):
        if is_experts(node) or is_matrix(node) or isinstance(node, nn.Conv1d):
            return None
        if type(node) in (LoRALinear, nn.Embedding, nn.QuantizedEmbedding):
            return None
    if not isinstance(node, dict | list):
        return None
    children = node.items() if isinstance(node, dict) else enumerate(node)
    found = (stray_matrix(child, f"{path}.{name}".lstrip(".")) for name, child in children)
    return next(filter(None, found), None)


def _adapted(lora: Any, down: Product, up: Product, x: mx.array) -> mx.array:
    """A LoRA layer, whose three products may each have another class."""
    return lora.linear(x) + (lora.scale * up(down(x))).astype(x.dtype)


def _outline(owner: Any) -> str:
    """All that can decide which kernel multiplies by a module's weights, or by a bare matrix."""
    leaves = dict(tree_flatten(owner)).items()
    arrays = [(name, x.shape, x.dtype) for name, x in leaves if isinstance(x, mx.array)]
    return f"{type(owner).__name__} of {arrays}"


def _class_of_linear(linear: Product, x: mx.array) -> RowClass:
    return best_class(linear, cancelling_examples(linear, x.shape[-1], x.dtype))


def _class_of_matrix(module: nn.Module, x: mx.array) -> RowClass:
    if type(module) is not nn.Linear and mx.issubdtype(module.weight.dtype, mx.floating):
        # Such as a router, which gives its choice in place of the product.
        weight = _noise_like(module.weight)
        return _class_of_linear(lambda rows: rows @ weight.T, x)
    linear = copy.copy(module)
    if "bias" in linear:  # which would drown what is left of a sum
        linear.bias = mx.zeros_like(module.bias)
    return _class_of_linear(linear, x)


def _class_of_tied(embedding: nn.Module, x: mx.array) -> RowClass:
    return _class_of_linear(embedding.as_linear, x)


def _class_of_factor(matrix: mx.array, x: mx.array) -> RowClass:
    noise = _noise_like(matrix)  # an adapter's own values may all be zero
    return _class_of_linear(lambda rows: rows @ noise, x)


def _class_of_experts(experts: nn.Module, x: mx.array, indices: mx.array) -> RowClass:
    """Of all their matrices together, as mlx-lm sorts the rows for them from some number on."""
    return best_class(experts, examples_for_experts(x, indices))


def _noise_like(matrix: mx.array) -> mx.array:
    noise = mx.random.normal(matrix.shape, key=mx.random.key(0)) * max(matrix.shape) ** -0.5
    return noise.astype(matrix.dtype)
