"""Adopting the points of format 1, whose fingerprint did not notice every change of weights.

The first model that matches that fingerprint renames them, and from then on they are its alone.
They are read as they are, and a conversation that goes on from one is saved in today's format.
"""

import hashlib
from typing import Any

import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten

from ...decoding.decoder import Decoder
from ...drafter.config import Config, MtpConfig
from ...target.options import CacheOptions
from .file import unchecked_notes
from .fingerprint import Fingerprint, kv_layout, short_digest
from .folder import Folder, Name

_BITS = {1: mx.uint8, 2: mx.uint16, 4: mx.uint32, 8: mx.uint32}  # by an item's bytes


def adopt_format_1(
    folder: Folder, own: Fingerprint, decoder: Decoder, options: CacheOptions, settings: Any
) -> None:
    """`settings` are as format 1 had them in its fingerprint."""
    names = folder.names()
    one_of_each = {name.fingerprint: name for name in names}
    if not any(_awaits_adoption(folder, name) for name in one_of_each.values()):
        return
    old = _fingerprint(decoder, options, settings)
    for name in names:
        if name.fingerprint == old:
            folder.path_of(name).replace(folder.path_of(name._replace(fingerprint=own.adopted)))


def _awaits_adoption(folder: Folder, name: Name) -> bool:
    notes = unchecked_notes(folder.path_of(name))
    return (notes.get("format"), notes.get("name")) == ("1", str(name))


def _fingerprint(decoder: Decoder, options: CacheOptions, settings: Any) -> str:
    described = ["1", settings, *kv_layout(options), _sums(decoder.model.parameters())]
    if decoder.drafter:
        weights = decoder.drafter.parameters()
        weights.pop("mask_embedding", None)  # it was not read then, and has no part in a context
        described += [_layout(decoder.drafter.config), _sums(weights)]
    if decoder.vision:
        family = decoder.vision.family
        described.append(_sums(family.stored_tower()))
        described += [path.read_bytes().hex() for path in family.processor_files]
    return short_digest(described)


def _layout(config: Config) -> list[Any]:
    if isinstance(config, MtpConfig):
        return [config.kind, config.reads_normed, config.layer.rope_parameters]
    if not config.has_usual_rope:
        return []  # matches no point, since their keys were rotated in the usual way
    rope = config.rope
    return [config.target_layer_ids, config.windows, rope.kind, rope.theta, rope.factor]


def _sums(weights: dict[str, Any]) -> str:
    """A hash of the sums of the bits in each row and each column."""
    arrays, digest = dict(tree_flatten(weights)), hashlib.sha256()
    weights.clear()  # so that a tower, which is read only for this, does not pile up in memory
    for name in sorted(arrays):
        array = arrays.pop(name)
        digest.update(f"{name} {array.dtype} {array.shape}".encode())
        bits = array.reshape(-1, *(array.shape[-1:] or [1])).view(_BITS[array.itemsize])
        for sums in (bits.sum(axis=0), bits.sum(axis=1)):
            digest.update(np.array(sums.astype(mx.uint32)).data)
    return digest.hexdigest()
