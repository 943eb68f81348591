"""From a `.metal` file to a callable kernel."""

from collections.abc import Callable, Sequence
from functools import cache
from importlib.resources import files
from typing import Any, TypeVar

import mlx.core as mx

SIMD_WIDTH = 32
# M2 chips have refused threadgroups above 448 threads.
MAX_THREADS = 256
# The most sequences in a launch. Each brings up to three buffers, and Metal binds 31.
SLOTS = 8

_Item = TypeVar("_Item")


def on_metal() -> bool:
    return mx.metal.is_available() and mx.default_device() == mx.gpu


@cache
def metal_kernel(
    name: str, inputs: str, outputs: str, slots: int = SLOTS
) -> Callable[..., list[mx.array]]:
    """The kernel whose body is `<name>.metal`; argument names are separated by spaces.

    A name such as `state*` stands for an array in each of `slots` slots, which the body reaches by
    `state_of(slot)`. MLX first copies each input that is not row-contiguous.
    """
    source = files(__package__).joinpath(f"{name}.metal").read_text(encoding="utf-8")
    for slotted in (each[:-1] for each in f"{inputs} {outputs}".split() if each.endswith("*")):
        choices = "".join(f"(slot) == {slot} ? {slotted}{slot} : " for slot in range(1, slots))
        macro = f"{slotted}_of"
        source = f"#define {macro}(slot) ({choices}{slotted}0)\n{source}#undef {macro}\n"
    kernel: Any = mx.fast.metal_kernel(
        name=f"dflash2_{name}",
        input_names=_expanded(inputs, slots),
        output_names=_expanded(outputs, slots),
        source=source,
    )
    return kernel


def filled(items: Sequence[_Item], slots: int = SLOTS) -> list[_Item]:
    """An item for each slot. The unused ones repeat the first, so one build serves any number."""
    return [*items, *[items[0]] * (slots - len(items))]


def _expanded(names: str, slots: int) -> list[str]:
    return [
        name.replace("*", str(slot))
        for name in names.split()
        for slot in range(slots if name.endswith("*") else 1)
    ]
