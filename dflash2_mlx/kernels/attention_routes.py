"""Which way of attention serves each size of block: checked and timed on the user's GPU."""

from bisect import bisect_left
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import mlx.core as mx

from ..system.memory import trim_buffer_cache
from ..system.store import Measurement
from .examples import AttentionShapes, attention_examples, binary_tree
from .forest import Forest, chain_of
from .launch import SLOTS, on_metal
from .sight import Sight, Stored
from .tree_attention import (
    WIDTHS,
    Way,
    apart,
    folded,
    fused_calls,
    one_call,
    tiles_for,
    tree_attention,
)
from .trials import best_seconds, fault_of, warn_of

WAYS: dict[str, Way] = {"mlx": one_call, "twin": fused_calls, "kernel": tree_attention}
# A block takes the way of the next of these sizes.
ROWS = (2, 3, 4, 5, 6, 8, 12, 16, 24, 32, 64)
# Attention over fewer keys is cheap in any way, so it is left to MLX.
LEAST_CONTEXT = 256

_CHECKED_CONTEXT = LEAST_CONTEXT + 61  # several spans, and a block that straddles two steps
_TIMED_ROUNDS = 3
# A model with wider keys than Qwen3.8's is timed on fewer, which bounds the memory.
_TIMED_CONTEXT, _MOST_TIMED_ENTRIES = 32_768, 2**25
# A batch is timed at that context and at this one, where it is the launches that count. It takes
# the way of the one that its longest sequence is nearer to, in ratio.
_SHORT_CONTEXT, _LONG_FROM = 1024, 6000
_TIMED_BATCH_ROWS = 4
_BATCHES = [(False, False), (False, True), (True, False), (True, True)]


class Routes(NamedTuple):
    chains: list[str]  # the name of a way for each of `ROWS`
    trees: list[str]
    # The batches that share one launch of the kernel: (all take plain steps, a context is long).
    together: Sequence[tuple[bool, bool]] = ()

    def attend(
        self, queries: mx.array, stored: Sequence[Stored], scale: float, sight: Sight
    ) -> mx.array:
        forest, is_long = sight.forest, max(sight.contexts) >= _LONG_FROM
        may_share = len(stored) > 1 and max(forest.rows) <= ROWS[-1]
        if may_share and (forest.is_plain, is_long) in self.together:
            return WAYS["kernel"](queries, stored, scale, sight)
        return apart(self.way_alone, queries, stored, scale, sight)

    def way_alone(self, sight: Sight) -> Way:
        (rows,), (branches,), (context,) = sight.forest.rows, sight.forest.branches, sight.contexts
        if context < LEAST_CONTEXT or not ROWS[0] <= rows <= ROWS[-1]:
            return one_call
        return WAYS[(self.trees if branches else self.chains)[bisect_left(ROWS, rows)]]


def choose_attention(shapes: AttentionShapes) -> Way:
    return checked_routes(shapes).attend if on_metal() else folded


def kernel_fault(shapes: AttentionShapes) -> str | None:
    """Runs each variant of the kernel, so that none is first built in the middle of a reply."""
    sizes = range(1, ROWS[-1] + 1)
    variants = {tiles_for(shapes.group * rows, shapes.width): rows for rows in sizes}
    sights = [_alone(rows, branches, _CHECKED_CONTEXT) for rows, branches in _sizes()]
    for rows in variants.values():
        forest = Forest([[-1], binary_tree(rows), chain_of(min(rows, 2))])
        sights.append(Sight(forest, [70, _CHECKED_CONTEXT, 3]))
    return fault_of(WAYS["kernel"], in_float32, attention_examples(shapes, sights))


def in_float32(queries: mx.array, stored: Sequence[Stored], scale: float, sight: Sight) -> mx.array:
    """What the kernel is checked against. In 16 bits, MLX may round the scores."""
    wide = [Stored(k.astype(mx.float32), v.astype(mx.float32), ()) for k, v, *_ in stored]
    result = apart(lambda _: one_call, queries.astype(mx.float32), wide, scale, sight)
    return result.astype(queries.dtype)


def timed_context(shapes: AttentionShapes) -> int:
    return min(_TIMED_CONTEXT, _MOST_TIMED_ENTRIES // (shapes.kv_heads * shapes.width))


def timings(shapes: AttentionShapes, names: list[str]) -> dict[tuple[int, bool], dict[str, float]]:
    """By rows and whether they branch: the seconds of one layer in each of those ways."""
    ways, context = [WAYS[name] for name in names], timed_context(shapes)
    calls = attention_examples(shapes, [_alone(*size, context) for size in _sizes()])
    return {
        size: dict(zip(names, best_seconds(ways, [call], _TIMED_ROUNDS), strict=True))
        for size, call in zip(_sizes(), calls, strict=True)
    }


def fastest(seconds: dict[str, float]) -> str:
    return min(seconds, key=seconds.__getitem__)


def checked_routes(shapes: AttentionShapes) -> Routes:
    names = ["mlx", "twin"]
    if shapes.width in WIDTHS:
        if fault := kernel_fault(shapes):
            warn_of(f"tree_attention {fault}")
        else:
            names.append("kernel")

    def parse(stored: Any) -> Routes:
        routes = Routes(**stored)
        if any(len(own) != len(ROWS) or not set(own) <= set(names) for own in routes[:2]):
            raise ValueError("it has other sizes or ways")
        return routes._replace(
            together=[(is_plain, is_long) for is_plain, is_long in routes.together]
        )

    measurement = Measurement("attention", f"{shapes} and batches by {', '.join(names)}")
    if not (routes := measurement.recall(parse)):
        seconds = timings(shapes, names)
        chains, trees = ([fastest(seconds[rows, each]) for rows in ROWS] for each in (False, True))
        routes = Routes(chains, trees)
        if "kernel" in names:
            routes = Routes(chains, trees, _faster_together(shapes, routes))
        measurement.store(routes._asdict())
        trim_buffer_cache()
    return routes


def _faster_together(shapes: AttentionShapes, alone: Routes) -> list[tuple[bool, bool]]:
    """The kinds of batch for which one launch beats each sequence's own way."""
    sights = [
        Sight(
            Forest([binary_tree(1 if is_plain else _TIMED_BATCH_ROWS)] * SLOTS),
            [timed_context(shapes) if is_long else _SHORT_CONTEXT] * SLOTS,
        )
        for is_plain, is_long in _BATCHES
    ]
    ways: list[Way] = [WAYS["kernel"], partial(apart, alone.way_alone)]
    timed = (best_seconds(ways, [c], _TIMED_ROUNDS) for c in attention_examples(shapes, sights))
    return [kind for kind, (one, each) in zip(_BATCHES, timed, strict=True) if one <= each]


def _sizes() -> list[tuple[int, bool]]:
    """Rows, and whether they branch."""
    return [(rows, branches) for rows in ROWS for branches in (False, True)]


def _alone(rows: int, branches: bool, context: int) -> Sight:
    return Sight(Forest([binary_tree(rows) if branches else chain_of(rows)]), [context])
