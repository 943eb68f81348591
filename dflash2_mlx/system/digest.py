"""Digests of weights."""

from collections.abc import Iterable
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import xxhash
from mlx.utils import tree_flatten

_SAMPLES, _SAMPLE_BYTES = 512, 1024  # of each file


def weights_digest(network: nn.Module) -> str:
    """32 hex digits that any change to the parameters changes, by an adapter or a cast too."""
    return arrays_digest(dict(tree_flatten(network.parameters())))


def files_mark(paths: Iterable[Path]) -> str:
    """32 hex digits that tell checkpoints apart, from samples of their files.

    It takes milliseconds and does not depend on how the weights are loaded, but may miss a small
    change. So it must decide nothing but speed.
    """
    digest = xxhash.xxh3_128()
    for path in paths:
        digest.update(f"{(size := path.stat().st_size)} ".encode())
        with path.open("rb") as file:
            for offset in range(0, size, max(size // _SAMPLES, _SAMPLE_BYTES)):
                file.seek(offset)
                digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()


def arrays_digest(arrays: dict[str, mx.array]) -> str:
    """Hashes each name, type, shape and byte. XXH3 does that about as fast as memory can be read,
    and reads the arrays where they lie.

    It empties `arrays`, so that those that are loaded only for this do not pile up in memory.
    """
    digest = xxhash.xxh3_128()
    for name in sorted(arrays):
        array = arrays.pop(name)
        digest.update(f"{name} {array.dtype} {array.shape}".encode())
        bits = array.view(mx.uint16) if array.dtype == mx.bfloat16 else array  # NumPy has none
        digest.update(np.ascontiguousarray(bits).data)
    return digest.hexdigest()
