"""A weight matrix, packed or not, and the way from one packing to another."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass

import mlx.core as mx

from .network import drafter_dtype


@dataclass(frozen=True)
class Packing:
    """The arguments of `mx.quantize`."""

    bits: int
    group_size: int = 64
    mode: str = "affine"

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

    def unpacked(self) -> mx.array:
        if self.packing is None:
            return self.arrays[0]
        weight, scales, biases = (*self.arrays, None)[:3]
        assert weight is not None and scales is not None
        return mx.dequantize(weight, scales, biases, **asdict(self.packing))

    def repacked(self, packing: Packing | None, dtype: mx.Dtype) -> "Matrix":
        """This matrix in another packing, with its floats in `dtype`. Rounding is at the stored
        precision, whatever `dtype` is."""
        if packing == self.packing:
            return self.cast(dtype)
        if packing is None:
            return Matrix((self.cast(dtype).unpacked().astype(dtype),))
        dense = self.unpacked()
        packed = mx.quantize(dense.astype(drafter_dtype(dense.dtype)), **asdict(packing))
        return Matrix(tuple(packed), packing).cast(dtype)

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
        names = (f"{module}.{part}" for part in ("weight", "scales", "biases"))
        return dict(zip(names, self.arrays, strict=False))
