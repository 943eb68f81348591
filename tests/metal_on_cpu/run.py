"""One launch: lays out the buffers, then runs the threads forwards and backwards."""

import ctypes
import math
from collections import Counter
from collections.abc import Sequence

import mlx.core as mx
import numpy as np
from numpy.lib.stride_tricks import as_strided

from .build import load
from .trace import Launch
from .translate import translate

MAX_THREADS = 256
# Unowned bytes on both sides of a buffer, so that a stray index does not land in a neighbour.
_GUARD = 1 << 20


class KernelFault(RuntimeError):
    pass


class _Buffer(ctypes.Structure):
    """`runtime::Buffer`."""

    _fields_ = (
        ("name", ctypes.c_char_p),
        ("start", ctypes.c_void_p),
        ("count", ctypes.c_size_t),
        ("item_size", ctypes.c_size_t),
        ("writable", ctypes.c_bool),
        ("loaded", ctypes.c_size_t),
    )


def run(launch: Launch, inputs: Sequence[mx.array], loads: Counter) -> list[mx.array]:
    """Adds to `loads` how many items were read from each input, by its name."""
    if math.prod(launch.threadgroup) > MAX_THREADS:
        raise KernelFault(f"threadgroup {launch.threadgroup} has more than {MAX_THREADS} threads")
    program = translate(launch)
    library = load(program.text)
    sources = _bind_inputs(program.buffers[: -len(launch.outputs)], inputs, launch)

    results = []
    for backwards in (False, True):
        outputs = [_guarded(shape, dtype) for shape, dtype in launch.outputs]
        described = [
            _Buffer(name.encode(), bits.ctypes.data, bits.size, bits.itemsize, i >= len(sources))
            for i, (name, bits) in enumerate(zip(program.buffers, sources + outputs, strict=True))
        ]
        buffers = (_Buffer * len(described))(*described)
        if fault := _dispatch(library, launch, buffers, backwards):
            raise KernelFault(f"{launch.name}: {fault}")
        results.append(outputs)
    loads.update({buffer.name.decode(): buffer.loaded for buffer in buffers})

    if not all(map(np.array_equal, *results)):
        raise KernelFault(f"{launch.name}: the result depends on the order of the threads")
    return [
        mx.array(bits).view(dtype)
        for bits, (_, dtype) in zip(results[0], launch.outputs, strict=True)
    ]


def _dispatch(library: ctypes.CDLL, launch: Launch, buffers: ctypes.Array, backwards: bool) -> str:
    library.dispatch.restype = ctypes.c_char_p
    return library.dispatch(
        buffers,
        len(buffers),
        (ctypes.c_uint * 3)(*launch.grid),
        (ctypes.c_uint * 3)(*launch.threadgroup),
        backwards,
    ).decode()


def _bind_inputs(names: list[str], inputs: Sequence[mx.array], launch: Launch) -> list[np.ndarray]:
    """MLX follows an input `x` with buffers `x_shape` and `x_strides` if the source names them."""
    bound, remaining = [], iter(inputs)
    for name in names:
        owner, _, detail = name.rpartition("_")
        if owner not in names or detail not in ("shape", "strides"):
            array = next(remaining)
            memory, strides = _laid_out(array, launch.copies_inputs)
            bound.append(memory)
        elif detail == "shape":
            bound.append(_copied(mx.array(array.shape, mx.int32)))
        else:
            bound.append(_copied(mx.array(strides, mx.int64)))
    return bound


def _laid_out(array: mx.array, in_row_order: bool) -> tuple[np.ndarray, list[int]]:
    """The memory that a kernel is given, and its strides. Any gaps in it hold NaN."""
    if in_row_order:
        bits = _copied(array)
        return bits, [stride // bits.itemsize for stride in bits.strides]
    bits = np.asarray(array.view(mx.uint16) if array.dtype == mx.bfloat16 else array)
    strides = [stride // bits.itemsize for stride in bits.strides]
    memory = _guarded([1 + np.dot(strides, np.subtract(bits.shape, 1))], array.dtype)
    memory.view(np.uint8)[:] = 0xFF
    as_strided(memory.view(bits.dtype), bits.shape, bits.strides)[:] = bits
    return memory, strides


def _copied(array: mx.array) -> np.ndarray:
    bits = _guarded(array.shape, array.dtype)
    bits.reshape(-1).view(np.uint8)[:] = np.asarray(mx.contiguous(array).flatten().view(mx.uint8))
    return bits


def _guarded(shape: Sequence[int], dtype: mx.Dtype) -> np.ndarray:
    """Unsigned integers as wide as `dtype`, because numpy has no bfloat16."""
    memory = np.empty(math.prod(shape) * dtype.size + 2 * _GUARD, np.uint8)
    return memory[_GUARD:-_GUARD].view(f"u{dtype.size}").reshape(shape)
