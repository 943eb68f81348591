"""A drafter's `mask_embedding.pt`, read without PyTorch and without unpickling.

`torch.save` writes a zip: a pickle that describes each tensor, and a file with each one's bytes.
Unpickling runs whatever a pickle names. Here its constants are only listed, and must be those of
`{"mask_token_id": id, "embedding": tensor}`.
"""

import math
import pickletools
import zipfile
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np

from ...errors import DFlashError
from ...system.files import check_present
from ..config import DrafterConfig

MASK_FILE = "mask_embedding.pt"

# Real ones have about 10 KB. The limits also hold for what the zip expands to.
_MAX_BYTES, _MAX_PICKLE_BYTES = 2**24, 2**16
_REBUILD = "torch._utils _rebuild_tensor_v2"
_DTYPES = {
    "torch BFloat16Storage": mx.bfloat16,
    "torch HalfStorage": mx.float16,
    "torch FloatStorage": mx.float32,
}
_EXPECTED_NAMES = {_REBUILD, *_DTYPES, "torch._utils _rebuild_parameter", "collections OrderedDict"}


def read_mask_embedding(path: Path, config: DrafterConfig) -> mx.array:
    """The mask's row, `[hidden]`. Refuses one that was saved for another config."""
    check_present(path)
    try:
        token, row = _token_and_row(path)
    except Exception as error:  # a zip's decompressors share no error
        raise DFlashError(
            f"{path} is damaged, or is not what torch.save writes for a mask_token_id and its "
            f"embedding ({error!s:.120}). Download it again."
        ) from None
    if (token, len(row)) != (config.mask_token_id, config.hidden_size):
        raise DFlashError(
            f"{path} has {len(row)} values for token {token}, but the config has a width of "
            f"{config.hidden_size} and the mask {config.mask_token_id}. "
            "Download both again, from the same repository."
        )
    return row


def _token_and_row(path: Path) -> tuple[int, mx.array]:
    if path.stat().st_size > _MAX_BYTES:
        raise ValueError(f"it has over {_MAX_BYTES:,} bytes")
    with zipfile.ZipFile(path) as archive:
        # All lies in one folder, named as the file was when it was saved.
        members = {each.filename.partition("/")[2]: each for each in archive.infolist()}
        if "byteorder" in members and _read(archive, members["byteorder"]) != b"little":
            raise ValueError("it is not little-endian")
        if "data.pkl" not in members:
            raise ValueError("it has no data.pkl")
        constants = _constants(_read(archive, members["data.pkl"], _MAX_PICKLE_BYTES))
        dtype, key, start, width = _row_in(constants)
        data = _read(archive, members[f"data/{key}"])[start * dtype.size :][: width * dtype.size]
    if len(data) != width * dtype.size:
        raise ValueError("the tensor is cut off")
    match _after("mask_token_id", constants):
        case [int(token), *_]:
            return token, mx.array(np.frombuffer(data, np.uint8)).view(dtype)
    raise ValueError("mask_token_id is no whole number")


def _read(archive: zipfile.ZipFile, member: zipfile.ZipInfo, limit: int = _MAX_BYTES) -> bytes:
    if member.file_size > limit or member.compress_type > zipfile.ZIP_DEFLATED:
        raise ValueError(f"{member.filename} may expand to over {limit:,} bytes")
    with archive.open(member) as file:
        return file.read(limit)


def _constants(pickled: bytes) -> list[Any]:
    """Its names, strings and numbers in order. Where a tuple ends there is a `()`."""
    constants: list[Any] = []
    for opcode, value, _ in pickletools.genops(pickled):
        if opcode.proto > 2:
            raise ValueError("its pickle's protocol is above torch.save's usual 2")
        if opcode.name in ("GLOBAL", "INST") and value not in _EXPECTED_NAMES:
            raise ValueError(f"it names {value!r}")
        if "TUPLE" in opcode.name:
            constants.append(())
        elif value is not None and not opcode.name.endswith(("PUT", "GET")):
            constants.append(value)
    return constants


def _row_in(constants: list[Any]) -> tuple[mx.Dtype, str, int, int]:
    """The type of the only tensor, its storage's key, where in that it starts, and its length."""
    if constants.count("storage") != 1 or not _after("embedding", constants):
        raise ValueError("it must hold one tensor, under the key embedding")
    match _after(_REBUILD, constants):
        case ["storage", kind, str(key), _device, _size, (), int(start), *rest] if start >= 0:
            shape = rest[: rest.index(())]
            strides = _after((), rest)[: len(shape)]
            if shape and math.prod(shape) == shape[-1] > 0 and strides[-1] == 1:
                return _DTYPES[kind], key, start, shape[-1]
            raise ValueError(f"the tensor is {shape}, and not one whole row")
    raise ValueError("the tensor is not a plain one")


def _after(item: Any, constants: list[Any]) -> list[Any]:
    return constants[constants.index(item) + 1 :] if item in constants else []
