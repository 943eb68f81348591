"""A checkpoint's tensors, matched by name and shape to the ones a drafter needs."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import mlx.core as mx

from ..errors import DFlashError
from .quantization import PACKINGS, Packing

_META_NAMES = {"encoder.fc.": "fc.", "encoder.output_norm_enc.": "hidden_norm."}


@dataclass(frozen=True)
class TensorFiles:
    path: Path
    outlines: dict[str, mx.array]  # for shapes and types; never evaluated
    read: Callable[[str], mx.array]  # once for each name


@dataclass(frozen=True)
class Stored:
    """Where one of the drafter's parameters is."""

    names: tuple[str, ...]  # weight, then scales and biases if packed
    packing: Packing | None = None


def match_tensors(
    files: TensorFiles, expected: dict[str, mx.array], skipped: tuple[str, ...]
) -> dict[str, Stored]:
    """Refuses any other tensor, unless its name starts with one of `skipped`."""
    unclaimed = {_our_name(name): name for name in files.outlines}
    try:
        if len(unclaimed) < len(files.outlines):
            raise DFlashError("a tensor has both Meta's name and z-lab's in the drafter")
        found = {name: _claim(files, unclaimed, name, like) for name, like in expected.items()}
        for name in unclaimed:
            if not name.startswith(skipped):
                raise DFlashError(f"tensor {name!s:.100} is not part of the drafter")
    except DFlashError as error:
        raise DFlashError(
            f"{files.path}: {error} that the config describes. "
            "Download both again, from the same repository."
        ) from None
    return found


def _our_name(name: str) -> str:
    for theirs, ours in _META_NAMES.items():
        if name.startswith(theirs):
            return ours + name.removeprefix(theirs)
    return name


def _claim(files: TensorFiles, unclaimed: dict[str, str], name: str, like: mx.array) -> Stored:
    # z-lab stores the codebooks without `.weight`, and converters add it.
    module = name.removesuffix(".weight")
    keys = [name if name in unclaimed else f"{module}.weight"]
    if keys[0] not in unclaimed:
        raise DFlashError(f"tensor {name} is missing from the drafter")
    packed = f"{module}.scales" in unclaimed and like.ndim >= 2
    if packed:
        keys += [key for key in (f"{module}.scales", f"{module}.biases") if key in unclaimed]
    names = tuple(unclaimed.pop(key) for key in keys)
    arrays = [files.outlines[key] for key in names]
    found = ", ".join(map(_describe, arrays))

    if packed:
        # The packing follows from the shapes, so it need not be declared or be the same throughout.
        for packing in PACKINGS:
            if packing.explains(arrays, like.shape):
                return Stored(names, packing)
        raise DFlashError(
            f"quantized {module} ({found}) is no packing of {list(like.shape)} in the drafter"
        )
    kind = mx.floating if mx.issubdtype(like.dtype, mx.floating) else mx.integer
    if arrays[0].shape != like.shape or not mx.issubdtype(arrays[0].dtype, kind):
        raise DFlashError(f"tensor {names[0]} is {found}, but {list(like.shape)} in the drafter")
    return Stored(names)


def _describe(array: mx.array) -> str:
    return f"{list(array.shape)} {str(array.dtype).removeprefix('mlx.core.')}"
