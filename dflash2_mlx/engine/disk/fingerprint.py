"""What must be equal, besides the prompt, for a stored point to be right."""

import hashlib
import json
from importlib.metadata import version
from typing import Any, NamedTuple

from mlx.utils import tree_flatten

from ...decoding.decoder import Decoder
from ...system.digest import arrays_digest, weights_digest
from ...target.options import CacheOptions
from .file import FORMAT

# Raise this when a change of ours alters what a prompt leaves in the caches, beyond rounding.
# Points of format 1 were computed under 1, so they can then be adopted no longer.
ARITHMETIC = 1


class Fingerprint(NamedTuple):
    target: str
    context: str  # of the drafter's context alone; empty without a drafter

    @property
    def adopted(self) -> str:
        """For the points of format 1, in which one file holds both parts."""
        return short_digest(["adopted", self.target, self.context])


def fingerprint(decoder: Decoder, options: CacheOptions, settings: Any) -> Fingerprint:
    """Weights count as they are loaded, so with any adapter and cast. `settings` is JSON of all
    else that changes what the model computes."""
    target = [FORMAT, ARITHMETIC, version("mlx"), settings, *kv_layout(options)]
    target.append(weights_digest(decoder.model))
    if decoder.vision:  # even with images off, so that turning them on loses no point
        family = decoder.vision.family
        target.append(arrays_digest(family.stored_tower()))
        target += [path.read_bytes().hex() for path in family.processor_files]
    if not (drafter := decoder.drafter):
        return Fingerprint(short_digest(target), "")
    weights = dict(tree_flatten([each.parameters() for each in drafter.context_modules]))
    context = [drafter.context_layout, arrays_digest(weights)]
    return Fingerprint(short_digest(target), short_digest(context))


def kv_layout(options: CacheOptions) -> list[Any]:
    quantization = [options.kv_bits, options.kv_group_size, options.quantized_kv_start]
    return [options.max_kv_size, quantization if options.kv_bits else None]


def short_digest(described: Any) -> str:
    return hashlib.sha256(json.dumps(described, sort_keys=True).encode()).hexdigest()[:16]
