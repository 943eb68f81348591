"""A weight matrix, packed or not, and the way from one packing to another."""

from dataclasses import asdict, dataclass

import mlx.core as mx

from .model import drafter_dtype

GROUP_SIZE = 64


@dataclass(frozen=True)
class Packing:
    """The arguments of `mx.quantize`."""

    bits: int
    group_size: int = GROUP_SIZE
    mode: str = "affine"


@dataclass(frozen=True)
class Matrix:
    arrays: tuple[mx.array, ...]  # weight, then scales and biases if packed
    packing: Packing | None = None

    def unpacked(self) -> mx.array:
        if self.packing is None:
            return self.arrays[0]
        weight, scales, biases = self.arrays
        return mx.dequantize(weight, scales, biases, **asdict(self.packing))

    def repacked(self, packing: Packing | None, dtype: mx.Dtype) -> "Matrix":
        """With floats in `dtype`. Rounding is at the stored precision, whatever `dtype` is."""
        if packing == self.packing:
            return self._cast(dtype)
        if packing is None:
            return Matrix((self._cast(dtype).unpacked().astype(dtype),))
        dense = self.unpacked()
        packed = mx.quantize(dense.astype(drafter_dtype(dense.dtype)), **asdict(packing))
        return Matrix(tuple(packed), packing)._cast(dtype)

    def _cast(self, dtype: mx.Dtype) -> "Matrix":
        arrays = (
            a.astype(dtype) if mx.issubdtype(a.dtype, mx.floating) else a for a in self.arrays
        )
        return Matrix(tuple(arrays), self.packing)

    def named(self, module: str) -> dict[str, mx.array]:
        names = (f"{module}.{part}" for part in ("weight", "scales", "biases"))
        return dict(zip(names, self.arrays, strict=False))
