"""A checkpoint's tensors, matched by name and shape to the ones a drafter needs."""

from pathlib import Path
from typing import cast

import mlx.core as mx

from ..errors import DFlashError
from ..files import weight_files
from .quantization import Matrix, Packing

Shape = tuple[int, ...]


def read_tensors(folder: Path, expected: dict[str, Shape]) -> dict[str, Matrix]:
    """One entry for each expected name. Lazy: no weight is read until it is evaluated."""
    paths = weight_files(folder, "*.safetensors")
    stored: dict[str, mx.array] = {}
    for path in paths:
        stored |= cast(dict[str, mx.array], mx.load(str(path)))
    try:
        found = {name: _take(stored, name, shape) for name, shape in expected.items()}
        if stored:
            raise DFlashError(f"tensor {min(stored)} is not part of the drafter")
    except DFlashError as error:
        raise DFlashError(
            f"{paths[0] if len(paths) == 1 else folder}: {error} that config.json describes. "
            "Download both again, from the same repository."
        ) from None
    return found


def _take(stored: dict[str, mx.array], name: str, shape: Shape) -> Matrix:
    # z-lab stores the codebooks without `.weight`, and converters add it.
    module = name.removesuffix(".weight")
    key = name if name in stored else f"{module}.weight"
    if key not in stored:
        raise DFlashError(f"tensor {name} is missing from the drafter")
    weight = stored.pop(key)
    if f"{module}.scales" in stored and len(shape) == 2:
        return _take_packed(stored, module, weight, shape)
    if weight.shape != shape or not mx.issubdtype(weight.dtype, mx.floating):
        raise DFlashError(f"tensor {key} is {_describe(weight)}, but {list(shape)} in the drafter")
    return Matrix((weight,))


def _take_packed(
    stored: dict[str, mx.array], module: str, weight: mx.array, shape: Shape
) -> Matrix:
    """The packing follows from the shapes, so it need not be declared or be the same throughout."""
    parts = [stored.pop(key) for key in (f"{module}.scales", f"{module}.biases") if key in stored]
    rows, width = shape
    if weight.dtype == mx.uint32 and len(parts) == 2:
        for packing in (Packing(b, g) for b in (2, 3, 4, 5, 6, 8) for g in (32, 64, 128)):
            if weight.shape == (rows, width * packing.bits / 32) and all(
                part.shape == (rows, width / packing.group_size)
                and mx.issubdtype(part.dtype, mx.floating)
                for part in parts
            ):
                return Matrix((weight, *parts), packing)
    found = ", ".join(map(_describe, [weight, *parts]))
    raise DFlashError(f"quantized {module} ({found}) is no packing of {list(shape)} in the drafter")


def _describe(array: mx.array) -> str:
    return f"{list(array.shape)} {str(array.dtype).removeprefix('mlx.core.')}"
