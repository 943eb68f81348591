"""A drafter in NVIDIA ModelOpt's NVFP4, read and run with no second rounding.

Its values and their scales are, bit for bit, those of MLX's `nvfp4` mode. It also has one factor
for each matrix, which `mx.quantized_matmul` does not take, and which would push the 8-bit scales
out of their range. So that factor multiplies the product.
"""

from dataclasses import asdict, replace

import mlx.core as mx
import mlx.nn as nn

from .tensors import NVFP4_WITH_GAINS, TensorFiles

# For engines that also quantize activations and the cache.
_UNUSED = (".input_scale", ".k_scale", ".v_scale")


def from_modelopt(files: TensorFiles) -> TensorFiles:
    """The same files, with each NVFP4 matrix as `NVFP4_WITH_GAINS` has it."""
    modules = {
        name.removesuffix(".weight") for name in files.outlines if _is_nvfp4(files.outlines, name)
    }
    if not modules:
        return files
    theirs = {name: name for name in files.outlines if not name.endswith(_UNUSED)}
    for module in modules:
        theirs[f"{module}.scales"] = theirs.pop(f"{module}.weight_scale")
        theirs[f"{module}.gains"] = theirs.pop(f"{module}.weight_scale_2")
    rows = {module: len(files.outlines[f"{module}.weight"]) for module in modules}

    def converted(name: str, array: mx.array) -> mx.array:
        module, _, part = name.rpartition(".")
        if module in modules and part == "weight":
            return array.view(mx.uint32)
        if module in modules and part == "gains":
            return mx.repeat(array, rows[module])
        return array

    outlines = {name: converted(name, files.outlines[old]) for name, old in theirs.items()}
    return replace(
        files,
        outlines={name: mx.zeros_like(array) for name, array in outlines.items()},
        read=lambda name: converted(name, _read_now(files, theirs[name])),
    )


def _is_nvfp4(outlines: dict[str, mx.array], name: str) -> bool:
    weight, factor = outlines[name], outlines.get(f"{name}_scale_2")
    return (
        name.endswith(".weight")
        and f"{name}_scale" in outlines
        and (factor is not None and factor.size == 1)
        and (weight.dtype == mx.uint8 and weight.ndim == 2 and weight.shape[1] % 8 == 0)
    )


def _read_now(files: TensorFiles, name: str) -> mx.array:
    mx.eval(array := files.read(name))  # by itself: a GPU that waits for a slow disk times out
    return array


class LinearWithGains(nn.QuantizedLinear):
    gains: mx.array

    def __call__(self, x: mx.array) -> mx.array:
        product = mx.quantized_matmul(x, self.weight, self.scales, **asdict(NVFP4_WITH_GAINS))
        return product * self.gains + self.bias if "bias" in self else product * self.gains


class EmbeddingWithGains(nn.QuantizedEmbedding):
    gains: mx.array

    def __call__(self, x: mx.array) -> mx.array:
        return super().__call__(x) * self.gains[x][..., None]

    def as_linear(self, x: mx.array) -> mx.array:
        return super().as_linear(x) * self.gains


def with_gains(module: nn.Module) -> nn.Module:
    """An empty layer to hold the weight of `module` as `NVFP4_WITH_GAINS`."""
    is_linear = isinstance(module, nn.Linear)
    quantized = LinearWithGains.from_linear if is_linear else EmbeddingWithGains.from_embedding
    layer = quantized(module, **asdict(NVFP4_WITH_GAINS))
    layer.gains = mx.ones(len(module.weight))
    layer.freeze()
    return layer
