"""A digest of weights, which any change to them changes."""

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import xxhash
from mlx.utils import tree_flatten


def weights_digest(network: nn.Module) -> str:
    """32 hex digits for the parameters as they are now, so with any adapter and cast."""
    return arrays_digest(dict(tree_flatten(network.parameters())))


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
