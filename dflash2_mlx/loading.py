"""`load` and `load_drafter`. Whatever can be refused is refused before the weights move."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.tokenizer_utils import TokenizerWrapper

from . import small_pair
from .blas import use_openblas
from .decoding.pair import make_pair
from .drafter.checkpoint import Bits, check_bits, open_checkpoint, read_drafter
from .drafter.config import read_config
from .drafter.fit import TargetShape, check_fit
from .drafter.model import Drafter, drafter_dtype
from .errors import DFlashError
from .hub import Repository
from .kernels.launch import on_metal
from .memory import warn_if_too_large, weight_bytes
from .target.checkpoint import (
    cast_target,
    context_limit,
    empty_target,
    fetch_target,
    open_target,
    read_target_config,
    stated_sizes,
)
from .target.parts import find_parts

_DTYPES = {"float32": mx.float32, "bfloat16": mx.bfloat16, "float16": mx.float16}
# A CPU has a fast matrix product only in float32. Larger models are not worth twice the memory.
_WIDEN_ON_CPU_UP_TO = 4 * 10**9


@dataclass(frozen=True)
class Loaded:
    model: nn.Module
    tokenizer: TokenizerWrapper
    drafter: Drafter | None
    folder: Path  # the model's
    context_limit: int | None


def load(
    model: str | Path | None = None,
    draft_model: str | Path | None = None,
    *,
    draft_bits: Bits = "auto",
    dtype: str | mx.Dtype | None = None,
    tokenizer_config: dict[str, Any] | None = None,
    model_config: dict[str, Any] | None = None,
    adapter_path: str | None = None,
    revision: str | None = None,
    trust_remote_code: bool = False,
) -> tuple[nn.Module, TokenizerWrapper, Drafter | None]:
    """Loads a model, its tokenizer and a drafter, each from a folder or the hub.

    Args:
        model: With none, the small pair.
        draft_model: With none, the third result is None and decoding is plain.
        draft_bits: As `bits` of `load_drafter`.
        dtype: "float32", "bfloat16" or "float16". By default the model stays as stored,
            except that a small unquantized one runs in float32 on a CPU.

    The other arguments are `mlx_lm.load`'s, and apply to the model.
    """
    if model is None:
        model, draft_model = small_pair.MODEL, draft_model or small_pair.DRAFTER
    loaded = load_pair(
        model,
        draft_model,
        draft_bits=draft_bits,
        dtype=dtype,
        revision=revision,
        tokenizer_config=tokenizer_config,
        model_config=model_config,
        adapter_path=adapter_path,
        trust_remote_code=trust_remote_code,
    )
    return loaded.model, loaded.tokenizer, loaded.drafter


def load_drafter(path: str | Path, bits: Bits = "auto") -> Drafter:
    """Loads a DFlash drafter from a folder or the hub, quantizing it as it is read.

    Args:
        bits: 4, 8, or None for as stored. By default 4 on Metal, where a quantized drafter
            stays as stored, and unpacked float32 on a CPU, which is faster there.
    """
    check_bits(bits)
    repository = Repository(path)
    read_config(repository.file("config.json"))
    return read_drafter(_fetch_drafter(repository), bits)


def load_pair(
    model: str | Path,
    draft_model: str | Path | None,
    *,
    draft_bits: Bits = "auto",
    dtype: str | mx.Dtype | None = None,
    revision: str | None = None,
    check_model: Callable[[nn.Module], None] = lambda _: None,
    **mlx_lm_options: Any,
) -> Loaded:
    """`check_model` may refuse the architecture; it gets a model that has no weights yet."""
    check_bits(draft_bits)
    wanted_dtype = _parse_dtype(dtype)
    target = Repository(model, revision)
    draft = None if draft_model is None else Repository(draft_model)

    config = read_target_config(target)
    if draft:
        draft_config = read_config(draft.file("config.json"))
        check_fit(draft_config, TargetShape(*stated_sizes(config)), draft.name, target.name)
    if (empty := empty_target(target)) is not None:
        check_model(empty)
    if target.folder:
        fetch_target(target)  # a damaged folder is refused before the drafter is downloaded
    draft_folder = _fetch_drafter(draft) if draft else None
    folder = fetch_target(target)

    use_openblas()
    network, tokenizer = open_target(folder, **mlx_lm_options)
    if wanted_dtype := wanted_dtype or _fastest_dtype(network):
        cast_target(network, wanted_dtype)
    drafter = None
    if draft_folder:
        drafter = read_drafter(draft_folder, draft_bits, drafter_dtype(find_parts(network).dtype))
    warn_if_too_large(weight_bytes(network, drafter))
    mx.eval(network.parameters())
    mx.clear_cache()
    if drafter is not None:
        make_pair(network, drafter)  # runs the probe and the kernels' check now
    return Loaded(network, tokenizer, drafter, folder, context_limit(config))


def _fetch_drafter(repository: Repository) -> Path:
    folder = repository.download(["config.json", "*.safetensors"])
    open_checkpoint(folder)
    return folder


def _parse_dtype(dtype: str | mx.Dtype | None) -> mx.Dtype | None:
    name = str(dtype).removeprefix("mlx.core.")
    if dtype is not None and name not in _DTYPES:
        raise DFlashError(f"dtype must be one of {', '.join(_DTYPES)}, not {dtype!r}.")
    return _DTYPES.get(name)


def _fastest_dtype(model: nn.Module) -> mx.Dtype | None:
    quantized = any("scales" in module for module in model.modules())
    if on_metal() or quantized or weight_bytes(model) > _WIDEN_ON_CPU_UP_TO:
        return None
    return mx.float32
