"""Tensors that a file holds as one and the network as several. They are split as they are read."""

import mlx.core as mx

from ..config import DrafterConfig
from .tensors import TensorFiles

_JOINED_PROJECTIONS = ".qkv_proj."
_JOINED_NORMS = "enc.aux_norm.weight"  # GGUF's, with a row for each tap

Parts = dict[str, slice | int]  # by the network's name: its rows of the joined tensor


def split_joined(files: TensorFiles, config: DrafterConfig) -> TensorFiles:
    """The same files, with each joined tensor replaced by its parts."""
    outlines: dict[str, mx.array] = {}
    origins: dict[str, tuple[str, Parts]] = {}
    for name, outline in files.outlines.items():
        # A stand-in, since the file's own outline would keep the values once they are read.
        blank = mx.zeros(outline.shape, outline.dtype)
        parts = _parts(name, outline.shape, config)
        if parts and not parts.keys() & files.outlines.keys():
            outlines |= {part: blank[rows] for part, rows in parts.items()}
            origins |= dict.fromkeys(parts, (name, parts))
        else:
            outlines[name] = blank
    unclaimed: dict[str, mx.array] = {}

    def read(name: str) -> mx.array:
        if name not in origins:
            return files.read(name)
        if name not in unclaimed:
            joined, parts = origins[name]
            whole = files.read(joined)
            unclaimed.update({part: whole[rows] for part, rows in parts.items()})
        return unclaimed.pop(name)

    return TensorFiles(files.path, outlines, read)


def _parts(name: str, shape: tuple[int, ...], config: DrafterConfig) -> Parts:
    """Empty unless it is a joined tensor with the rows that the config implies."""
    taps = len(config.target_layer_ids)
    if name == _JOINED_NORMS and shape[:1] == (taps,):
        return {f"aux_hidden_norms.{tap}.weight": tap for tap in range(taps)}
    queries = config.num_attention_heads * config.head_dim
    keys = config.num_key_value_heads * config.head_dim
    # Packing is along the rows' width, so scales and biases split as the weight does.
    if _JOINED_PROJECTIONS in name and shape[:1] == (queries + 2 * keys,):
        shares = {"q": slice(queries), "k": slice(queries, -keys), "v": slice(-keys, None)}
        return {name.replace(_JOINED_PROJECTIONS, f".{x}_proj."): shares[x] for x in shares}
    return {}
