"""Which way of attention serves each size of block: checked and timed on the user's GPU."""

from bisect import bisect_left
from collections.abc import Callable
from typing import Any, NamedTuple

import mlx.core as mx

from ..system.memory import trim_buffer_cache
from ..system.store import Measurement
from .examples import AttentionShapes, attention_examples
from .launch import on_metal
from .tree_attention import WIDTHS, one_call, tiling, tree_attention, tree_attention_twin
from .trials import best_seconds, fault_of, warn_of

WAYS: dict[str, Callable[..., mx.array]] = {
    "mlx": one_call,
    "twin": tree_attention_twin,
    "kernel": tree_attention,
}
# A block takes the way of the next of these sizes.
ROWS = (2, 3, 4, 5, 6, 8, 12, 16, 24, 32, 64)
# Attention over fewer keys is cheap in any way, so it is left to MLX.
LEAST_CONTEXT = 256

_CHECKED_CONTEXT = LEAST_CONTEXT + 61  # several spans, and a block that straddles two steps
_TIMED_ROUNDS = 3
# A model with wider keys than Qwen3.8's is timed on fewer, which bounds the memory.
_TIMED_CONTEXT, _MOST_TIMED_ENTRIES = 32_768, 2**25


class Routes(NamedTuple):
    """The name of a way for each of `ROWS`."""

    chains: list[str]
    trees: list[str]

    def way(self, rows: int, branches: bool) -> Callable[..., mx.array]:
        names, size = self.trees if branches else self.chains, bisect_left(ROWS, rows)
        return WAYS[names[size] if size < len(ROWS) else "mlx"]

    @classmethod
    def all_by(cls, name: str) -> "Routes":
        return cls([name] * len(ROWS), [name] * len(ROWS))


def choose_routes(shapes: AttentionShapes) -> Routes:
    return _checked_routes(shapes) if on_metal() else Routes.all_by("mlx")


def kernel_fault(shapes: AttentionShapes) -> str | None:
    """Runs each variant of the kernel, so that none is first built in the middle of a reply."""

    def variant(rows: int) -> int:
        return tiling(shapes.heads // shapes.kv_heads * rows, shapes.width)[1]

    between = {variant(rows): rows for rows in range(ROWS[0], ROWS[-1])}
    missed = between.keys() - set(map(variant, ROWS))
    sizes = [*ROWS, *(between[each] for each in missed)]
    examples = attention_examples(shapes, _CHECKED_CONTEXT, sizes)
    return fault_of(WAYS["kernel"], _twin_in_float32, list(examples.values()))


def timed_context(shapes: AttentionShapes) -> int:
    return min(_TIMED_CONTEXT, _MOST_TIMED_ENTRIES // (shapes.kv_heads * shapes.width))


def timings(shapes: AttentionShapes, names: list[str]) -> dict[tuple[int, bool], dict[str, float]]:
    """By rows and whether they branch: the seconds of one layer in each of those ways."""
    ways, found = [WAYS[name] for name in names], {}
    for size, call in attention_examples(shapes, timed_context(shapes), ROWS).items():
        found[size] = dict(zip(names, best_seconds(ways, [call], _TIMED_ROUNDS), strict=True))
    return found


def fastest(seconds: dict[str, float]) -> str:
    return min(seconds, key=seconds.__getitem__)


def _checked_routes(shapes: AttentionShapes) -> Routes:
    names = ["mlx", "twin"]
    if shapes.width in WIDTHS:
        if fault := kernel_fault(shapes):
            warn_of(f"tree_attention {fault}")
        else:
            names.append("kernel")

    def parse(stored: Any) -> Routes:
        routes = Routes(**stored)
        if any(len(own) != len(ROWS) or not set(own) <= set(names) for own in routes):
            raise ValueError("it has other sizes or ways")
        return routes

    measurement = Measurement("attention", f"{shapes} by {', '.join(names)}")
    if not (routes := measurement.recall(parse)):
        seconds = timings(shapes, names)
        chains, trees = ([fastest(seconds[rows, each]) for rows in ROWS] for each in (False, True))
        routes = Routes(chains, trees)
        measurement.store(routes._asdict())
        trim_buffer_cache()
    return routes


def _twin_in_float32(queries: mx.array, keys: mx.array, values: mx.array, *rest: Any) -> mx.array:
    """MLX may round the scores to 16 bits, which must not be held against the kernel."""
    q, k, v = (x.astype(mx.float32) for x in (queries, keys, values))
    return tree_attention_twin(q, k, v, *rest).astype(queries.dtype)
