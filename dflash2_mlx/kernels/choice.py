"""Kernel or twin: the check at load, on the user's GPU and at the models' own shapes."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import mlx.core as mx

from ..errors import warn
from .convolution import convolve, convolve_twin
from .examples import DeltaShapes, Shapes, examples, top_k_examples, tree_delta_examples
from .launch import on_metal
from .pair_scores import pair_scores, pair_scores_twin
from .top_k import top_k, top_k_twin
from .tree_delta import tree_delta, tree_delta_twin
from .walk import MAX_CANDIDATES, walk, walk_twin

# Timings this short are noisy, so a twin has to win clearly.
_TWIN_MUST_TAKE_UNDER = 0.9
_TIMED_ROUNDS = 5
_LAUNCHES_PER_ROUND = 8
# The kernel makes one round for each place, so a sort wins beyond this.
_MAX_TOP_K = 64


@dataclass(frozen=True)
class Kernels:
    convolve: Callable[..., mx.array]
    top_k: Callable[..., tuple[mx.array, mx.array]]
    pair_scores: Callable[..., mx.array]
    walk: Callable[..., tuple[mx.array, mx.array]]


METAL = Kernels(convolve, top_k, pair_scores, walk)
# On a CPU `mx.compile` runs a C++ compiler for each new shape, which costs more than it saves.
TWINS = Kernels(convolve_twin, top_k_twin, pair_scores_twin, walk_twin)


def choose_kernels(shapes: Shapes) -> Kernels:
    return _checked_kernels(shapes) if on_metal() else TWINS


@cache
def choose_top_k(vocab: int, k: int) -> Callable[..., tuple[mx.array, mx.array]]:
    """The sampler's top-k: a function of float32 `[rows, vocab]` and `k`, like `Kernels.top_k`."""
    if not on_metal() or k > min(vocab, _MAX_TOP_K):
        return top_k_twin
    return _better("top_k", top_k, mx.compile(top_k_twin), top_k_examples(vocab, k))


def choose_tree_delta(shapes: DeltaShapes) -> Callable[..., mx.array]:
    return _checked_tree_delta(shapes) if on_metal() else tree_delta_twin


@cache
def _checked_tree_delta(shapes: DeltaShapes) -> Callable[..., mx.array]:
    return _better("tree_delta", tree_delta, tree_delta_twin, tree_delta_examples(shapes))


@cache
def _checked_kernels(shapes: Shapes) -> Kernels:
    chosen = {name: mx.compile(twin) for name, twin in vars(TWINS).items()}
    faults: list[str] = []
    for name, calls in examples(shapes).items():
        if name != "walk" or shapes.top_k <= MAX_CANDIDATES:
            chosen[name] = _better(name, vars(METAL)[name], chosen[name], calls, faults.append)
    if faults:
        _warn_of("; ".join(faults))
    return Kernels(**chosen)


def _better(
    name: str,
    kernel: Callable,
    twin: Callable,
    calls: list[tuple[Any, ...]],
    report: Callable[[str], None] | None = None,
) -> Callable:
    if fault := fault_of(kernel, twin, calls):
        (report or _warn_of)(f"{name} {fault}")
        return twin
    return twin if _twin_is_faster(kernel, twin, calls) else kernel


def _warn_of(faults: str) -> None:
    warn(
        f"Metal kernel {faults}. Plain MLX ops take over: "
        "the text is the same, drafting is a little slower."
    )


def fault_of(kernel: Callable, twin: Callable, calls: list[tuple[Any, ...]]) -> str | None:
    try:
        agrees = all(_agree(kernel(*call), twin(*call)) for call in calls)
    except Exception as error:  # whatever the driver raises, the twin can still serve
        return f"did not run ({' '.join(str(error).split())[:200]})"
    return None if agrees else "disagrees with its twin"


def _agree(got: Any, expected: Any) -> bool:
    if not isinstance(got, mx.array):
        return all(_agree(*pair) for pair in zip(got, expected, strict=True))
    if not mx.issubdtype(got.dtype, mx.floating):
        return bool(mx.array_equal(got, expected))
    tolerance = 1e-3 if got.dtype == mx.float32 else 2e-2
    return bool(mx.allclose(got, expected, rtol=tolerance, atol=tolerance))


def _twin_is_faster(kernel: Callable, twin: Callable, calls: list[tuple[Any, ...]]) -> bool:
    rounds = [(_seconds(kernel, calls), _seconds(twin, calls)) for _ in range(_TIMED_ROUNDS)]
    kernel_time, twin_time = map(min, zip(*rounds, strict=True))
    return twin_time < _TWIN_MUST_TAKE_UNDER * kernel_time


def _seconds(function: Callable, calls: list[tuple[Any, ...]]) -> float:
    start = time.perf_counter()
    mx.eval([function(*call) for call in calls * _LAUNCHES_PER_ROUND])
    return time.perf_counter() - start
