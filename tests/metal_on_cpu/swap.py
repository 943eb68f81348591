"""Puts the CPU runner in the place of `mx.fast.metal_kernel`."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from unittest.mock import patch

import mlx.core as mx
import pytest

from dflash2_mlx.kernels.launch import metal_kernel

from .build import COMPILER
from .run import run
from .trace import trace_launch


@contextmanager
def kernels_on_cpu(loads: Counter | None = None) -> Iterator[list[str]]:
    """Makes custom kernels runnable, and yields a list that gains each launch's kernel name.

    With Metal the real kernel runs and is only recorded. Without it a launch is eager, so it
    cannot be inside `mx.compile`, and `loads` counts the items read from each input.
    """
    has_metal = mx.metal.is_available()
    if not has_metal and COMPILER is None:
        pytest.skip("kernels need Metal or a C++ compiler (`c++`), and there is neither")
    define = mx.fast.metal_kernel
    launched: list[str] = []

    def define_recorded(name, *args, **kwargs):
        kernel = define(name, *args, **kwargs)

        def launch(*, inputs, **options):
            launched.append(name)
            if has_metal:
                return kernel(inputs=inputs, **options)
            return run(
                trace_launch(kernel, inputs, options), inputs, Counter() if loads is None else loads
            )

        return launch

    metal_kernel.cache_clear()
    try:
        with patch.object(mx.fast, "metal_kernel", define_recorded):
            yield launched
    finally:
        metal_kernel.cache_clear()
