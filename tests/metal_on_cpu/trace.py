"""What MLX would hand to Metal, read from the graph without evaluating it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
from mlx.utils import tree_flatten


@dataclass(frozen=True)
class Launch:
    name: str
    source: str  # with MLX's signature and template instantiation
    grid: tuple[int, ...]  # in threads, so the last threadgroup may be partial
    threadgroup: tuple[int, ...]
    outputs: list[tuple[tuple[int, ...], mx.Dtype]]
    copies_inputs: bool  # those that are not row-contiguous

    @classmethod
    def of(cls, primitive: dict[str, Any]) -> "Launch":
        name, source, _, *sizes = primitive["arguments"][:9]
        copies_inputs = primitive["arguments"][10]
        outputs = [(shape, dtype) for _, shape, dtype in primitive["outputs"]]
        return cls(name, source, tuple(sizes[:3]), tuple(sizes[3:]), outputs, copies_inputs)


def primitives(function: Callable, *arguments: Any) -> list[dict[str, Any]]:
    """Every operation between `function`'s array arguments and its results, in order."""

    def on_arrays(*arrays: mx.array) -> Any:
        traced = iter(arrays)
        results = function(*(next(traced) if isinstance(a, mx.array) else a for a in arguments))
        return [array for _, array in tree_flatten(results)]

    arrays = [a for a in arguments if isinstance(a, mx.array)]
    records: list[dict[str, Any]] = []
    mx.export_function(records.append, on_arrays, *arrays)
    return [record for record in records if record["type"] == "primitive"]


def trace_launch(kernel: Callable, inputs: Sequence[mx.array], options: dict[str, Any]) -> Launch:
    (primitive,) = primitives(lambda *arrays: kernel(inputs=arrays, **options), *inputs)
    return Launch.of(primitive)
