"""Kernel or twin: the check at load, on the user's GPU and at the models' own shapes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial

import mlx.core as mx

from ..system.store import Measurement
from .attention_routes import choose_attention, in_float32
from .convolution import convolve, convolve_twin
from .examples import (
    AttentionShapes,
    Shapes,
    delta_examples,
    drafters_attention_examples,
    examples,
    top_k_examples,
)
from .forest import MAX_TREE_ROWS
from .gated_delta import (
    EXACT_TWIN_DELTA,
    METAL_DELTA,
    TWIN_DELTA,
    ChooseDelta,
    DeltaKernels,
    DeltaShapes,
)
from .launch import on_metal
from .pair_scores import pair_scores, pair_scores_twin
from .sight import Quantization, Sight, Stored
from .top_k import top_k, top_k_twin
from .tree_attention import WIDTHS, Way, apart, folded, one_call, tiles_for, tree_attention
from .trials import Calls, best_seconds, compiled_if_sound, fault_of, warn_of
from .walk import MAX_CANDIDATES, walk, walk_twin

# Timings this short are noisy, so a twin has to win clearly.
_TWIN_MUST_TAKE_UNDER = 0.9
_TIMED_ROUNDS = 5
_LAUNCHES_PER_ROUND = 8
# Each k is another build, so the sampler's is rounded up to one of these. The kernel makes one
# round for each place, so a sort wins beyond the last.
SAMPLER_TOP_KS = (20, 64)


@dataclass(frozen=True)
class Kernels:
    convolve: Callable[..., mx.array]
    top_k: Callable[..., tuple[mx.array, mx.array]]
    pair_scores: Callable[..., mx.array]
    walk: Callable[..., tuple[mx.array, mx.array]]


@dataclass(frozen=True)
class TargetKernels:
    """What a target's layers compute with, by their shapes."""

    attention: Callable[
        [AttentionShapes, Quantization | None, bool], Way
    ]  # the last: whether exact
    delta: ChooseDelta
    exact_delta: ChooseDelta

    @classmethod
    def chosen_at_first_use(cls) -> "TargetKernels":
        """Each is checked and chosen when a layer first asks, as a rule during the probe."""
        return cls(cache(choose_attention), cache(choose_delta), cache(choose_exact_delta))


METAL = Kernels(convolve, top_k, pair_scores, walk)
# On a CPU `mx.compile` runs a C++ compiler for each new shape, which costs more than it saves.
TWINS = Kernels(convolve_twin, top_k_twin, pair_scores_twin, walk_twin)


def choose_kernels(shapes: Shapes) -> Kernels:
    return _checked_kernels(shapes) if on_metal() else TWINS


def best_of_rows(logits: mx.array, k: int) -> tuple[mx.array, mx.array]:
    """The sampler's top-k of float32 `[rows, vocab]`, like `Kernels.top_k`."""
    for size, chosen in choose_top_ks(logits.shape[1]).items():
        if k <= size:
            values, ids = chosen(logits, size)
            return values[:, :k], ids[:, :k]
    return top_k_twin(logits, k)


@cache
def choose_top_ks(vocab: int) -> dict[int, Callable[..., tuple[mx.array, mx.array]]]:
    """The sampler's kernel or twin for each size, rising. Without Metal no size is special."""
    sizes = [k for k in SAMPLER_TOP_KS if on_metal() and k <= vocab]
    return {
        k: _better("top_k", (vocab, k), top_k, top_k_twin, top_k_examples(vocab, k)) for k in sizes
    }


def choose_delta(shapes: DeltaShapes) -> DeltaKernels:
    if not on_metal():
        return TWIN_DELTA
    chosen = {
        name: _better(
            name,
            shapes,
            getattr(METAL_DELTA, name),
            getattr(TWIN_DELTA, name),
            calls,
            compiles=False,
        )
        for name, calls in delta_examples(shapes).items()
    }
    return TWIN_DELTA._replace(**chosen)


def choose_exact_delta(shapes: DeltaShapes) -> DeltaKernels:
    """All the kernels, or all the twins, as the two round differently. No timing has a say."""
    is_sound = on_metal() and not any(
        fault_of(getattr(METAL_DELTA, name), getattr(TWIN_DELTA, name), calls)
        for name, calls in delta_examples(shapes).items()
    )
    return METAL_DELTA if is_sound else EXACT_TWIN_DELTA


def choose_drafters_attention(shapes: AttentionShapes, rows: int) -> Way:
    """MLX's own for one sequence. For several, one build of the kernel, sized for `rows`."""
    if not on_metal():
        return folded
    each_by_mlx: Way = partial(apart, lambda _: one_call)
    if shapes.width not in WIDTHS:
        return each_by_mlx
    rows = min(rows, MAX_TREE_ROWS)
    kernel = partial(tree_attention, tiles=tiles_for(shapes.group * rows, shapes.width))
    calls, name = drafters_attention_examples(shapes, rows), "the drafter's tree_attention"
    together = _better(name, (shapes, rows), kernel, each_by_mlx, calls, False, exact=in_float32)

    def attend(queries: mx.array, stored: Sequence[Stored], scale: float, sight: Sight) -> mx.array:
        may_share = len(stored) > 1 and max(sight.forest.rows) <= MAX_TREE_ROWS
        return (together if may_share else each_by_mlx)(queries, stored, scale, sight)

    return attend


def _checked_kernels(shapes: Shapes) -> Kernels:
    chosen = dict(vars(TWINS))
    faults: list[str] = []
    for name, calls in examples(shapes).items():
        kernel, twin = vars(METAL)[name], chosen[name]
        if name == "walk" and shapes.top_k > MAX_CANDIDATES:
            chosen[name] = compiled_if_sound(twin, calls)
        else:
            chosen[name] = _better(name, shapes, kernel, twin, calls, report=faults.append)
    if faults:
        warn_of("; ".join(faults))
    return Kernels(**chosen)


def _better(
    name: str,
    shapes: object,
    kernel: Callable,
    twin: Callable,
    calls: Calls,
    compiles: bool = True,
    report: Callable[[str], None] = warn_of,
    exact: Callable | None = None,
) -> Callable:
    """The kernel, unless it is wrong or slower. It is checked in every process, but timed once.

    It is checked against `exact`, or else against its twin.
    """

    @cache
    def fallback() -> Callable:
        return compiled_if_sound(twin, calls) if compiles else twin

    if fault := fault_of(kernel, exact or twin, calls):
        report(f"{name} {fault}")
        return fallback()
    measurement = Measurement("kernel", f"{name} at {shapes}")
    takes_twin = measurement.recall({"kernel": False, "twin": True}.__getitem__)
    if takes_twin is None:
        takes_twin = _twin_is_faster(kernel, fallback(), calls)
        measurement.store("twin" if takes_twin else "kernel")
    return fallback() if takes_twin else kernel


def _twin_is_faster(kernel: Callable, twin: Callable, calls: Calls) -> bool:
    repeated = calls * _LAUNCHES_PER_ROUND
    kernel_time, twin_time = best_seconds([kernel, twin], repeated, _TIMED_ROUNDS)
    return twin_time < _TWIN_MUST_TAKE_UNDER * kernel_time
