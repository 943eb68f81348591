"""Which way of attention serves each size of block: checked and timed on the user's GPU."""

from bisect import bisect_left
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import mlx.core as mx
from mlx.utils import tree_map

from ..system.memory import trim_buffer_cache
from ..system.store import Measurement
from .examples import AttentionShapes, attention_examples, binary_tree
from .forest import Forest, chain_of
from .launch import SLOTS, on_metal
from .row_attention import along, exact_twin
from .sight import Quantization, Sight, Stored
from .tree_attention import (
    Way,
    apart,
    folded,
    fused_calls,
    kernel_serves,
    one_call,
    tiles_for,
    tree_attention,
)
from .trials import best_seconds, fault_of, warn_of

WAYS: dict[str, Way] = {"mlx": one_call, "twin": fused_calls, "kernel": tree_attention}
_exact_kernel = partial(tree_attention, exact=True)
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
    step: str = "mlx"  # the way of a single row, which is timed only for a quantized cache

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
        if context < LEAST_CONTEXT or rows > ROWS[-1]:
            return one_call
        if rows == 1:
            return WAYS[self.step]
        return WAYS[(self.trees if branches else self.chains)[bisect_left(ROWS, rows)]]


def choose_attention(
    shapes: AttentionShapes, quantization: Quantization | None = None, exact: bool = False
) -> Way:
    """An exact way is never chosen by time, which would change its bits from run to run."""
    if exact:
        is_sound = on_metal() and _kernel_is_sound(shapes, quantization, exact)
        return _exact_kernel if is_sound else exact_twin
    if on_metal():
        return checked_routes(shapes, quantization).attend
    return partial(apart, lambda _: one_call) if quantization else folded


def kernel_fault(
    shapes: AttentionShapes, quantization: Quantization | None = None, exact: bool = False
) -> str | None:
    """Runs each variant of the kernel, so that none is first built in the middle of a reply."""
    sizes = range(1, ROWS[-1] + 1)
    variants = {tiles_for(shapes.group * rows, shapes.width): rows for rows in sizes}
    sights = [] if exact else [_alone(*size, _CHECKED_CONTEXT) for size in _sizes(quantization)]
    for rows in variants.values():
        forest = Forest([[-1], binary_tree(rows), chain_of(min(rows, 2))])
        sights.append(Sight(forest, [70, _CHECKED_CONTEXT, 3]))
    calls = attention_examples(shapes, sights, quantization)
    if not exact:
        return fault_of(WAYS["kernel"], in_float32, calls)
    if fault := fault_of(_exact_kernel, in_float32, calls):
        return fault
    # 16 bits would hide most differences, until the one reply in which they show.
    unrounded = partial(_exact_kernel, dtype=mx.float32)
    if all(equals_plain_steps(unrounded, *call) for call in calls):
        return None
    return "gives a row other bits in a block than in a plain step"


def equals_plain_steps(
    way: Way, queries: mx.array, stored: Sequence[Stored], scale: float, sight: Sight
) -> bool:
    """Whether each row has the bits that it gets alone, from buffers that hold just its path."""
    steps: list[mx.array] = []
    for own, context, paths in zip(stored, sight.contexts, sight.forest.paths, strict=True):
        for path in paths:
            seen = context + len(path)
            keys, values = tree_map(mx.contiguous, along(own, context, path, [(0, seen)]))
            alone = Stored(keys, values, (keys, values), 0, own.quantization)
            query = queries[:, :, len(steps) : len(steps) + 1]
            steps.append(way(query, [alone], scale, _alone(1, False, seen - 1)))
    return bool(mx.array_equal(way(queries, stored, scale, sight), mx.concatenate(steps, axis=2)))


def in_float32(queries: mx.array, stored: Sequence[Stored], scale: float, sight: Sight) -> mx.array:
    """What the kernel is checked against. In 16 bits, MLX may round the scores."""

    def widened(x: Any, quantization: Quantization | None) -> mx.array:
        if not quantization:
            return x.astype(mx.float32)
        words, scales, biases = x
        return mx.dequantize(
            words, scales.astype(mx.float32), biases.astype(mx.float32), *quantization
        )

    wide = [Stored(widened(k, how), widened(v, how)) for k, v, _, _, how in stored]
    result = apart(lambda _: one_call, queries.astype(mx.float32), wide, scale, sight)
    return result.astype(queries.dtype)


def timed_context(shapes: AttentionShapes) -> int:
    return min(_TIMED_CONTEXT, _MOST_TIMED_ENTRIES // (shapes.kv_heads * shapes.width))


def timings(
    shapes: AttentionShapes, names: list[str], quantization: Quantization | None = None
) -> dict[tuple[int, bool], dict[str, float]]:
    """By rows and whether they branch: the seconds of one layer in each of those ways."""
    ways, context = [WAYS[name] for name in names], timed_context(shapes)
    sizes = _sizes(quantization)
    calls = attention_examples(shapes, [_alone(*size, context) for size in sizes], quantization)
    return {
        size: dict(zip(names, best_seconds(ways, [call], _TIMED_ROUNDS), strict=True))
        for size, call in zip(sizes, calls, strict=True)
    }


def fastest(seconds: dict[str, float]) -> str:
    return min(seconds, key=seconds.__getitem__)


def ways_for(quantization: Quantization | None, with_kernel: bool) -> list[str]:
    """MLX fuses nothing over a quantized cache, so there its own way is the kernel's twin."""
    return ["mlx", *([] if quantization else ["twin"]), *(["kernel"] if with_kernel else [])]


def checked_routes(shapes: AttentionShapes, quantization: Quantization | None = None) -> Routes:
    names = ways_for(quantization, _kernel_is_sound(shapes, quantization))
    if len(names) == 1:
        return Routes(names * len(ROWS), names * len(ROWS))

    def parse(stored: Any) -> Routes:
        routes = Routes(**stored)
        has_sizes = len(routes.chains) == len(routes.trees) == len(ROWS)
        if not has_sizes or not {*routes.chains, *routes.trees, routes.step} <= set(names):
            raise ValueError("it has other sizes or ways")
        return routes._replace(
            together=[(is_plain, is_long) for is_plain, is_long in routes.together]
        )

    layer = f"{shapes} with {quantization}" if quantization else shapes
    measurement = Measurement("attention", f"{layer} and batches by {', '.join(names)}")
    if not (routes := measurement.recall(parse)):
        seconds = timings(shapes, names, quantization)
        chains, trees = ([fastest(seconds[rows, each]) for rows in ROWS] for each in (False, True))
        routes = Routes(chains, trees, step=fastest(seconds[1, False]) if quantization else "mlx")
        if "kernel" in names:
            routes = routes._replace(together=_faster_together(shapes, quantization, routes))
        measurement.store(routes._asdict())
        trim_buffer_cache()
    return routes


def _kernel_is_sound(
    shapes: AttentionShapes, quantization: Quantization | None, exact: bool = False
) -> bool:
    if not kernel_serves(shapes.width, quantization):
        return False
    if fault := kernel_fault(shapes, quantization, exact):
        warn_of(f"tree_attention {fault}")
    return not fault


def _faster_together(
    shapes: AttentionShapes, quantization: Quantization | None, alone: Routes
) -> list[tuple[bool, bool]]:
    """The kinds of batch for which one launch beats each sequence's own way."""
    sights = [
        Sight(
            Forest([binary_tree(1 if is_plain else _TIMED_BATCH_ROWS)] * SLOTS),
            [timed_context(shapes) if is_long else _SHORT_CONTEXT] * SLOTS,
        )
        for is_plain, is_long in _BATCHES
    ]
    ways: list[Way] = [WAYS["kernel"], partial(apart, alone.way_alone)]
    calls = attention_examples(shapes, sights, quantization)
    timed = (best_seconds(ways, [call], _TIMED_ROUNDS) for call in calls)
    return [kind for kind, (one, each) in zip(_BATCHES, timed, strict=True) if one <= each]


def _sizes(quantization: Quantization | None) -> list[tuple[int, bool]]:
    """Rows, and whether they branch."""
    blocks = [(rows, branches) for rows in ROWS for branches in (False, True)]
    return [(1, False), *blocks] if quantization else blocks


def _alone(rows: int, branches: bool, context: int) -> Sight:
    return Sight(Forest([binary_tree(rows) if branches else chain_of(rows)]), [context])
