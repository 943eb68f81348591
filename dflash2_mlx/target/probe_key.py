"""All that the probe's verdicts depend on, which names the file that keeps them."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import is_dataclass
from importlib.metadata import version
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import xxhash
from mlx.utils import tree_flatten

from ..system.digest import arrays_digest
from ..system.store import Measurement
from .hollow import unread_products

_PACKAGE = Path(__file__).parent.parent


def verdicts_file(
    model: nn.Module, layer_ids: Sequence[int], about: str = "the probe"
) -> Measurement | None:
    """None if some of the model's code is in no file, as after a patch at Python's prompt.

    A measurement's name already holds the device and the versions of MLX and mlx-lm.
    """
    try:
        code = _code_digest(model)
    except OSError:
        return None
    unread, arrays = unread_products(model), {}
    described: list[object] = [(name, _settings(each)) for name, each in model.named_modules()]
    for name, leaf in dict(tree_flatten(model)).items():
        described.append((name, _plain(leaf)))
        owner = name.rpartition(".")[0]
        if isinstance(leaf, mx.array) and not {owner, owner.rpartition(".")[0]} & unread:
            arrays[name] = leaf
    subject = {
        "about": about,
        "dflash2-mlx": version("dflash2-mlx"),
        "code": code,
        "config": xxhash.xxh3_128_hexdigest(repr(described).encode()),
        "weights": arrays_digest(arrays),  # those that the probe reads
        "taps": list(layer_ids),
        "options": sorted(item for item in os.environ.items() if item[0].startswith("MLX_")),
    }
    return Measurement("verdicts", repr(subject))


def _code_digest(model: nn.Module) -> str:
    """Of the files that the model's methods are in, which may be a checkpoint's, and of ours."""
    methods = sorted({(c.co_qualname, c.co_firstlineno, c.co_filename) for c in _methods(model)})
    files = [Path(name) for name in dict.fromkeys(name for *_, name in methods)]
    files += sorted(path for ours in ("target", "kernels") for path in _sources(_PACKAGE / ours))
    digest = xxhash.xxh3_128(repr([method[:2] for method in methods]).encode())
    for path in files:
        digest.update(path.read_bytes())
    return digest.hexdigest()


def _methods(model: nn.Module) -> Iterator[CodeType]:
    classes = {base for own in set(map(type, model.modules())) for base in own.__mro__}
    for each in classes:
        yield from (m.__code__ for m in vars(each).values() if isinstance(m, FunctionType))


def _sources(folder: Path) -> Iterator[Path]:
    return (path for path in folder.rglob("*") if path.suffix in (".py", ".metal"))


def _settings(owner: Any) -> list[tuple[str, object]]:
    return [(name, _plain(value)) for name, value in sorted(vars(owner).items())]


def _plain(value: Any) -> object:
    """What describes a value alike in every process, so never its address."""
    if isinstance(value, mx.array):
        return value.shape, value.dtype
    if is_dataclass(value):
        return _settings(value)
    if isinstance(value, dict | list | tuple):
        return [(name, _plain(leaf)) for name, leaf in dict(tree_flatten(value)).items()]
    if isinstance(value, str | int | float | mx.Dtype | None):
        return value
    return getattr(value, "__qualname__", type(value).__qualname__)
