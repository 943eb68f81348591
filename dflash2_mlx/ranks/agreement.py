"""Refusing, at the start, ranks that would not compute the same model."""

from collections.abc import Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any

import mlx.core as mx
import xxhash

from ..config import ModelConfig, as_flag
from ..errors import DFlashError
from ..system.store import Measurement
from .rank import Rank

_PACKAGES = ("dflash2-mlx", "mlx", "mlx-lm")
# These may lie elsewhere on each Mac. What matters of them is compared by its contents.
_PATHS = {"model", "draft_model", "adapter_path", "chat_template", "prefix_cache_dir"}
_BLOCK_BYTES = 2**24


def agree_on_flags(rank: Rank, command: str, config: ModelConfig | None) -> None:
    values = {} if config is None else vars(config)
    names = values.keys() - _PATHS - {"inherited"}
    agree_on_options(rank, command, {as_flag(name): values[name] for name in sorted(names)})


def agree_on_options(rank: Rank, program: str, options: Mapping[str, Any]) -> None:
    versions = {f"the version of {name}": version(name) for name in _PACKAGES}
    _agree(rank, versions, "Install the same on every Mac.")
    described = {name: repr(value) for name, value in options.items()}
    remedy = "Give every rank the same flags, and the same settings file."
    _agree(rank, {"the program": program} | described, remedy)


def agree_on_files(rank: Rank, folder: Path, adapter: str | None, dtype: mx.Dtype) -> None:
    """Waits for the slowest rank's download."""
    patterns = ["config.json", "model*.safetensors", "*.py"]
    paths = [path for pattern in patterns for path in sorted(folder.glob(pattern))]
    if adapter:
        paths += [Path(adapter, "adapter_config.json"), Path(adapter, "adapters.safetensors")]
    # A head in a file of its own is a drafter, which only rank 0 fetches.
    digests = {path.name: _digest(path) for path in paths if path.name != "model-mtp.safetensors"}
    described = {f"the file {name}": f"the digest {each[:16]}" for name, each in digests.items()}
    _agree(rank, described, "Put the same files on every Mac.")
    # The default depends on the device, and a sum of unequal types is wrong in silence.
    _agree(rank, {"the model's precision": str(dtype)}, "Give --dtype.")


def _agree(rank: Rank, own: dict[str, str], remedy: str) -> None:
    """Rank 0 raises at the first difference. A follower only reports."""
    if rank.number:
        rank.link.send(own)
        return
    for number, theirs in enumerate(rank.link.receive(), start=1):
        for name in own | theirs:
            if own.get(name) != theirs.get(name):
                raise DFlashError(
                    f"Rank {number} differs from rank 0 in {name}: it has "
                    f"{theirs.get(name, 'none')}, and rank 0 has {own.get(name, 'none')}. {remedy}"
                )


def _digest(path: Path) -> str:
    """Of every byte. It is stored until the file changes, as a large model takes minutes."""
    status = path.stat()
    subject = str(path.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns
    stored = Measurement("digest", repr(subject))
    if known := stored.recall(str):
        return known
    digest = xxhash.xxh3_128()
    with path.open("rb") as file:
        while block := file.read(_BLOCK_BYTES):
            digest.update(block)
    stored.store(digest.hexdigest())
    return digest.hexdigest()
