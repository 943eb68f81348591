"""From a `.metal` file to a callable kernel."""

from collections.abc import Callable
from functools import cache
from importlib.resources import files
from typing import Any

import mlx.core as mx

SIMD_WIDTH = 32
# M2 chips have refused threadgroups above 448 threads.
MAX_THREADS = 256


def on_metal() -> bool:
    return mx.metal.is_available() and mx.default_device() == mx.gpu


@cache
def metal_kernel(
    name: str, inputs: str, outputs: str, takes_strides: bool = False
) -> Callable[..., list[mx.array]]:
    """The kernel whose body is `<name>.metal`; argument names are separated by spaces.

    Unless it `takes_strides`, MLX first copies each input that is not row-contiguous.
    """
    source = files(__package__).joinpath(f"{name}.metal").read_text(encoding="utf-8")
    kernel: Any = mx.fast.metal_kernel(
        name=f"dflash2_{name}",
        input_names=inputs.split(),
        output_names=outputs.split(),
        source=source,
        ensure_row_contiguous=not takes_strides,
    )
    return kernel
