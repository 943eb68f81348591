"""Comparing and timing several ways to compute one thing."""

import re
import time
from collections.abc import Callable, Sequence
from typing import Any

import mlx.core as mx

from ..errors import warn

Calls = list[tuple[Any, ...]]


def fault_of(kernel: Callable, twin: Callable, calls: Calls) -> str | None:
    """What is wrong with `kernel`, if anything. `twin` is trusted, so it must not be compiled."""
    expected = [twin(*call) for call in calls]
    mx.eval(expected)
    try:
        agrees = _agree([kernel(*call) for call in calls], expected)
    except Exception as error:  # whatever the driver raises, the twin can still serve
        # MLX's name for a build lists every input's type, and would crowd out the cause.
        cause = re.sub(r"custom_kernel_\w+", "the kernel", " ".join(str(error).split()))
        return f"did not run ({cause[:200]})"
    return None if agrees else "disagrees with its twin"


def warn_of(faults: str) -> None:
    warn(
        f"Metal kernel {faults}. Plain MLX ops take over: "
        "the text is the same, drafting is a little slower."
    )


def compiled_if_sound(function: Callable, calls: Calls) -> Callable:
    """`function` compiled, or as it is if that fails to build or gives other results."""
    compiled = mx.compile(function)
    return function if fault_of(compiled, function, calls) else compiled


def best_seconds(ways: Sequence[Callable], calls: Calls, rounds: int) -> list[float]:
    """For each way, the time of one call in its best round. The ways take turns."""
    timings = [[_seconds(way, calls) for way in ways] for _ in range(rounds)]
    return [min(own) / len(calls) for own in zip(*timings, strict=True)]


def _seconds(function: Callable, calls: Calls) -> float:
    start = time.perf_counter()
    mx.eval([function(*call) for call in calls])
    return time.perf_counter() - start


def _agree(got: Any, expected: Any) -> bool:
    if not isinstance(got, mx.array):
        return all(_agree(*pair) for pair in zip(got, expected, strict=True))
    if not mx.issubdtype(got.dtype, mx.floating):
        return bool(mx.array_equal(got, expected))
    tolerance = 1e-3 if got.dtype == mx.float32 else 2e-2
    return bool(mx.allclose(got, expected, rtol=tolerance, atol=tolerance))
