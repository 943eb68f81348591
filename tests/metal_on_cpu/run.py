"""One launch: lays out the buffers, then runs the threads forwards and backwards."""

import ctypes
import math
from collections.abc import Sequence

import mlx.core as mx
import numpy as np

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
    )


def run(launch: Launch, inputs: Sequence[mx.array]) -> list[mx.array]:
    if math.prod(launch.threadgroup) > MAX_THREADS:
        raise KernelFault(f"threadgroup {launch.threadgroup} has more than {MAX_THREADS} threads")
    program = translate(launch)
    library = load(program.text)
    sources = _bind_inputs(program.buffers[: -len(launch.outputs)], inputs)

    results = []
    for backwards in (False, True):
        outputs = [_guarded(shape, dtype) for shape, dtype in launch.outputs]
        buffers = [
            _Buffer(name.encode(), bits.ctypes.data, bits.size, bits.itemsize, i >= len(sources))
            for i, (name, bits) in enumerate(zip(program.buffers, sources + outputs, strict=True))
        ]
        if fault := _dispatch(library, launch, buffers, backwards):
            raise KernelFault(f"{launch.name}: {fault}")
        results.append(outputs)

    if not all(map(np.array_equal, *results)):
        raise KernelFault(f"{launch.name}: the result depends on the order of the threads")
    return [
        mx.array(bits).view(dtype)
        for bits, (_, dtype) in zip(results[0], launch.outputs, strict=True)
    ]


def _dispatch(library: ctypes.CDLL, launch: Launch, buffers: list[_Buffer], backwards: bool) -> str:
    library.dispatch.restype = ctypes.c_char_p
    return library.dispatch(
        (_Buffer * len(buffers))(*buffers),
        len(buffers),
        (ctypes.c_uint * 3)(*launch.grid),
        (ctypes.c_uint * 3)(*launch.threadgroup),
        backwards,
    ).decode()


def _bind_inputs(names: list[str], inputs: Sequence[mx.array]) -> list[np.ndarray]:
    """MLX follows an input `x` with a buffer `x_shape` if the source mentions one."""
    arrays: list[mx.array] = []
    remaining = iter(inputs)
    for name in names:
        is_shape = name.endswith("_shape") and name.removesuffix("_shape") in names
        arrays.append(mx.array(arrays[-1].shape, mx.int32) if is_shape else next(remaining))
    return [_copied(array) for array in arrays]


def _copied(array: mx.array) -> np.ndarray:
    bits = _guarded(array.shape, array.dtype)
    bits.reshape(-1).view(np.uint8)[:] = np.asarray(mx.contiguous(array).flatten().view(mx.uint8))
    return bits


def _guarded(shape: Sequence[int], dtype: mx.Dtype) -> np.ndarray:
    """Unsigned integers as wide as `dtype`, because numpy has no bfloat16."""
    memory = np.empty(math.prod(shape) * dtype.size + 2 * _GUARD, np.uint8)
    return memory[_GUARD:-_GUARD].view(f"u{dtype.size}").reshape(shape)
