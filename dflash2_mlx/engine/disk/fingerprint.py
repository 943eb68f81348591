"""What must be equal, besides the prompt, for a stored point to be right."""

import hashlib
import json
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.utils import tree_flatten

from ...decoding.decoder import Decoder
from ...target.options import CacheOptions
from .file import FORMAT

_BITS = {1: mx.uint8, 2: mx.uint16, 4: mx.uint32, 8: mx.uint32}  # by an item's bytes


def fingerprint(decoder: Decoder, options: CacheOptions, settings: Any) -> str:
    """A digest of the weights as loaded, so of any adapter and the precision too, of the drafter,
    of the vision tower and of the KV options. `settings` is JSON of all else that changes what the
    model computes."""
    quantized = options.kv_bits and [
        options.kv_bits,
        options.kv_group_size,
        options.quantized_kv_start,
    ]
    described = [FORMAT, settings, options.max_kv_size, quantized, _weights(decoder.model)]
    if decoder.drafter:
        described += [decoder.drafter.context_layout, _weights(decoder.drafter)]
    if decoder.vision:  # even with images off, so that turning them on loses no point
        family = decoder.vision.family
        described.append(_digest(family.stored_tower()))
        described += [path.read_bytes().hex() for path in family.processor_files]
    return hashlib.sha256(json.dumps(described, sort_keys=True).encode()).hexdigest()[:16]


def _weights(network: nn.Module) -> str:
    return _digest(dict(tree_flatten(network.parameters())))


def _digest(arrays: dict[str, mx.array]) -> str:
    """Hashing 15 GB would take seconds. So the device adds up the bits of each row and of each
    column, which every weight enters, and those sums are hashed.

    It empties `arrays`, so that those that are read only for this do not pile up in memory.
    """
    digest = hashlib.sha256()
    for name in sorted(arrays):
        array = arrays.pop(name)
        digest.update(f"{name} {array.dtype} {array.shape}".encode())
        bits = array.reshape(-1, *(array.shape[-1:] or [1])).view(_BITS[array.itemsize])
        for sums in (bits.sum(axis=0), bits.sum(axis=1)):
            digest.update(np.array(sums.astype(mx.uint32)).data)
    return digest.hexdigest()
