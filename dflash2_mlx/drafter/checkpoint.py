"""From a drafter's folder to a drafter in memory, quantized as it is read."""

from dataclasses import asdict
from pathlib import Path
from typing import Literal

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten

from ..errors import DFlashError, warn
from ..kernels.launch import on_metal
from .config import read_config
from .model import Drafter, drafter_dtype
from .quantization import GROUP_SIZE, Matrix, Packing
from .tensors import read_tensors

Bits = Literal[4, 8, "auto"] | None


def check_bits(bits: Bits) -> None:
    if bits not in (4, 8, None, "auto") or isinstance(bits, float):
        raise DFlashError(f"A drafter's bits must be 4, 8 or None (as stored), not {bits!r}.")


def open_checkpoint(folder: Path) -> tuple[Drafter, dict[str, Matrix]]:
    """An empty drafter and its stored tensors, checked against each other; nothing is read yet."""
    drafter = Drafter(read_config(folder / "config.json"))
    shapes = {name: array.shape for name, array in dict(tree_flatten(drafter.parameters())).items()}
    return drafter, read_tensors(folder, shapes)


def read_drafter(folder: Path, bits: Bits, dtype: mx.Dtype | None = None) -> Drafter:
    drafter, stored = open_checkpoint(folder)
    if dtype is None:
        unpacking = bits == "auto" and not on_metal()
        dtype = mx.float32 if unpacking else drafter_dtype(stored["norm.weight"].arrays[0].dtype)
    linears = {
        f"{path}.weight": module.weight.shape[1]
        for path, module in drafter.named_modules()
        if isinstance(module, nn.Linear)
    }
    packings = {
        name: _packing(stored[name].packing, width, bits) for name, width in linears.items()
    }
    if isinstance(bits, int) and any(p and p.bits < bits for p in packings.values()):
        warn(f"{folder} is stored in fewer than {bits} bits, and stays so: more would add nothing.")

    weights: dict[str, mx.array] = {}
    for name in list(stored):
        # One tensor at a time, so that the unquantized drafter is never in memory whole.
        matrix = stored.pop(name).repacked(packings.get(name), dtype)
        mx.eval(matrix.arrays)
        mx.clear_cache()
        module = name.removesuffix(".weight")
        weights |= matrix.named(module) if matrix.packing else {name: matrix.arrays[0]}

    def quantization_of(path: str, _: nn.Module) -> dict | bool:
        packing = packings.get(f"{path}.weight")
        return asdict(packing) if packing else False

    nn.quantize(drafter, class_predicate=quantization_of)
    drafter.load_weights(list(weights.items()))
    drafter.eval()
    return drafter


def _packing(stored: Packing | None, width: int, bits: Bits) -> Packing | None:
    """How a linear layer with `width` inputs is held in memory."""
    if bits == "auto":
        if not on_metal():
            return None  # a CPU pays for packed weights again on every row
        bits = None if stored else 4
    if bits is None or width % GROUP_SIZE or (stored and stored.bits <= bits):
        return stored
    return Packing(bits)
