"""A drafter's stored tensors: finding them by name, and quantizing or unpacking them."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import ClassVar

import mlx.core as mx

from ...errors import DFlashError
from ..network import drafter_dtype

_META_NAMES = {"encoder.fc.": "fc.", "encoder.output_norm_enc.": "hidden_norm."}


@dataclass(frozen=True)
class Packing:
    """The arguments of `mx.quantize`."""

    bits: int
    group_size: int = 64
    mode: str = "affine"

    parts: ClassVar = ("weight", "scales", "biases")

    def pack(self, dense: mx.array) -> tuple[mx.array, ...]:
        return tuple(mx.quantize(dense, **asdict(self)))

    def unpack(self, arrays: Sequence[mx.array]) -> mx.array:
        weight, scales, *biases = arrays
        return mx.dequantize(weight, scales, biases[0] if biases else None, **asdict(self))

    def explains(self, arrays: Sequence[mx.array], shape: tuple[int, ...]) -> bool:
        """Whether `arrays` are a matrix of `shape`, or one for each expert, packed like this."""
        (*rows, width), (weight, *parts) = shape, arrays
        # Only the affine mode has biases, and only its scales are floats.
        count, kind = (2, mx.floating) if self.mode == "affine" else (1, mx.uint8)
        return (
            (weight.dtype, weight.shape) == (mx.uint32, (*rows, width * self.bits / 32))
            and [part.shape for part in parts] == [(*rows, width / self.group_size)] * count
            and all(mx.issubdtype(part.dtype, kind) for part in parts)
        )


class _WithGains(Packing):
    """MLX's `nvfp4`, and a factor for each row. Rows, as layers are split and joined by them."""

    parts: ClassVar = ("weight", "scales", "gains")

    def pack(self, dense: mx.array) -> tuple[mx.array, ...]:
        gains = mx.maximum(mx.abs(dense).max(-1), 1e-20) / (6 * 448)  # the largest value and scale
        return *super().pack(dense.astype(mx.float32) / gains[:, None]), gains

    def unpack(self, arrays: Sequence[mx.array]) -> mx.array:
        return super().unpack(arrays[:2]) * arrays[2][:, None]

    def explains(self, arrays: Sequence[mx.array], shape: tuple[int, ...]) -> bool:
        return super().explains(arrays[:-1], shape) and arrays[-1].shape == shape[:1]


NVFP4_WITH_GAINS = _WithGains(4, 16, "nvfp4")  # see nvfp4.py
# All that MLX has.
PACKINGS = (
    *(Packing(bits, group) for bits in (4, 8, 2, 3, 5, 6) for group in (64, 32, 128)),
    Packing(4, 32, "mxfp4"),
    Packing(4, 16, "nvfp4"),
    Packing(8, 32, "mxfp8"),
)


@dataclass(frozen=True)
class Matrix:
    arrays: tuple[mx.array, ...]  # weight, then scales and biases if packed
    packing: Packing | None = None
    was_packed: Packing | None = None  # before a small change was added to it

    def unpacked(self) -> mx.array:
        return self.packing.unpack(self.arrays) if self.packing else self.arrays[0]

    def repacked(self, packing: Packing | None, dtype: mx.Dtype) -> "Matrix":
        """This matrix in another packing, with its floats in `dtype`. Rounding is at the stored
        precision, whatever `dtype` is."""
        if packing == self.packing:
            return self.cast(dtype)
        if packing is None:
            return Matrix((self.cast(dtype).unpacked().astype(dtype),))
        dense = self.unpacked()
        if self.was_packed and self.was_packed.bits <= packing.bits:
            dense = _dithered(dense, packing)
        return Matrix(packing.pack(dense.astype(drafter_dtype(dense.dtype))), packing).cast(dtype)

    def plus(self, change: mx.array) -> "Matrix":
        dense = self.unpacked()
        return Matrix(((dense + change).astype(drafter_dtype(dense.dtype)),), None, self.packing)

    def cast(self, dtype: mx.Dtype) -> "Matrix":
        floats = (
            a.astype(dtype) if mx.issubdtype(a.dtype, mx.floating) else a for a in self.arrays
        )
        return Matrix(tuple(floats), self.packing)

    def rows(self, start: int, end: int) -> "Matrix":
        return Matrix(tuple(array[start:end] for array in self.arrays), self.packing)

    def named(self, name: str) -> dict[str, mx.array]:
        """Its arrays under the names that MLX gives those of the parameter `name`."""
        if self.packing is None:
            return {name: self.arrays[0]}
        module = name.removesuffix(".weight")
        names = (f"{module}.{part}" for part in self.packing.parts)
        return dict(zip(names, self.arrays, strict=False))


def _dithered(dense: mx.array, packing: Packing) -> mx.array:
    """With half a level of noise either way, the same at each load.

    A tuning moves a weight by a small part of a level. Rounding to the nearest would take that
    back, and with it most of the gain. With noise, a few weights move by a whole level instead.
    """
    groups = mx.unflatten(dense, -1, (-1, packing.group_size))
    level = (groups.max(-1, keepdims=True) - groups.min(-1, keepdims=True)) / (2**packing.bits - 1)
    noise = mx.random.uniform(-0.5, 0.5, groups.shape, key=mx.random.key(0))
    return (groups + level * noise).astype(dense.dtype).reshape(dense.shape)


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
        parts = (f"{module}.{part}" for part in ("scales", "biases", "gains"))
        keys += [key for key in parts if key in unclaimed]
    names = tuple(unclaimed.pop(key) for key in keys)
    arrays = [files.outlines[key] for key in names]
    found = ", ".join(map(_describe, arrays))

    if packed:
        # The packing follows from the shapes, so it need not be declared or be the same throughout.
        for packing in (*PACKINGS, NVFP4_WITH_GAINS):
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
