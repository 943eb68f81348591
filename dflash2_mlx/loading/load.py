"""`load` and `load_drafter`. Whatever can be refused is refused before the weights move."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.tokenizer_utils import TokenizerWrapper

from ..config import SMALL_MODEL
from ..decoding.known_decoders import decoder_for
from ..drafter.formats.checkpoint import Bits, Checkpoint, check_bits
from ..drafter.network import DraftNetwork, drafter_dtype
from ..errors import DFlashError
from ..images.vision import find_vision, vision_of
from ..kernels.launch import on_metal
from ..ranks.agreement import agree_on_files
from ..ranks.division import Division
from ..ranks.launcher import launched
from ..ranks.opening import about_division, followers_working_sets, read_shares, script_joined
from ..ranks.rank import rank_sharing, this_rank
from ..system.blas import use_openblas
from ..system.files import check_safetensors
from ..system.memory import trim_buffer_cache, warn_if_too_large, weight_bytes
from ..target.options import CacheOptions
from ..target.parts import find_parts
from .capacity import Machine, Room
from .config_values import check_adapter_config
from .pairing import drafter_alone, find_drafter, named_drafter
from .target_files import TargetFiles, cast_target, open_target
from .tuned import with_its_adapter

# A name, None to find one, or False for no drafter.
DraftModel = str | Path | Literal[False] | None

_log = logging.getLogger("dflash2_mlx")
_DTYPES = {"float32": mx.float32, "bfloat16": mx.bfloat16, "float16": mx.float16}
# A CPU has a fast matrix product only in float32. Larger models are not worth twice the memory.
_WIDEN_ON_CPU_UP_TO = 4 * 10**9
_IMAGE_TOKENS = 1024  # of an image that a pipeline's rank 0 is left room for


def load(
    model: str | Path | None = None,
    draft_model: DraftModel = None,
    *,
    draft_bits: Bits = "auto",
    tuned: bool = True,
    dtype: str | mx.Dtype | None = None,
    tokenizer_config: dict[str, Any] | None = None,
    model_config: dict[str, Any] | None = None,
    adapter_path: str | None = None,
    revision: str | None = None,
    trust_remote_code: bool = False,
    pipeline: bool = False,
) -> tuple[nn.Module, TokenizerWrapper, DraftNetwork | None]:
    """Loads a model, its tokenizer and a drafter, each from a folder or the hub.

    Args:
        model: With none, the small pair.
        draft_model: With None, a known drafter for the model; with "dflash", "dspark" or "mtp",
            the known one of that kind. If None finds none, or with False, the third result is None.
        draft_bits: As `bits` of `load_drafter`.
        tuned: Whether to use what `dflash2 tune` or `serve --learn` has stored for the pair.
        dtype: "float32", "bfloat16" or "float16". By default the model stays as stored,
            except that a small unquantized one runs in float32 on a CPU.
        pipeline: In a script that `mlx.launch` has started on several ranks, whether each gets
            some of the layers, and not a part of every layer. There `load` returns only on rank 0.
            The others follow it, and exit when it does.

    The other arguments are `mlx_lm.load`'s, and apply to the model.
    """
    names: list[str | Path] | None = None
    if draft_model is not None:
        names = [] if draft_model is False else [draft_model]
    with script_joined(dtype=dtype, model_config=model_config, pipeline=pipeline):
        opened = open_models(
            TargetFiles(SMALL_MODEL if model is None else model, revision),
            names,
            draft_bits=draft_bits,
            tuned=tuned,
            dtype=dtype,
            pipeline=pipeline,
            tokenizer_config=tokenizer_config,
            model_config=model_config,
            adapter_path=adapter_path,
            trust_remote_code=trust_remote_code,
        )
    network, tokenizer, drafters = opened.network, opened.tokenizer, opened.read()
    if not drafters:
        return network, tokenizer, None
    decoder_for(network, drafters[0])  # runs the probe and the kernels' check now
    return network, tokenizer, drafters[0]


def load_drafter(
    path: str | Path, bits: Bits = "auto", *, revision: str | None = None
) -> DraftNetwork:
    """Loads a DFlash or DSpark drafter or an MTP head, quantizing it as it is read.

    Args:
        path: A folder, a GGUF file, or `owner/name[/subfolder or file.gguf][@revision]`. A
            model that has an MTP head among its files gives that head, and a folder that
            `dflash2 tune --out` wrote gives the tuned drafter.
        bits: 4, 8, or None for as stored. By default 4 on Metal, where a quantized drafter
            stays as stored, and unpacked float32 on a CPU, which is faster there.
    """
    check_bits(bits)
    return Checkpoint(drafter_alone(path, revision)).load(bits)


@dataclass(frozen=True)
class Opened:
    """A model and its drafters, checked. No weights take memory before `read`."""

    network: nn.Module
    tokenizer: TokenizerWrapper
    checkpoints: list[Checkpoint]
    draft_bits: Bits

    @property
    def outlines(self) -> list[DraftNetwork]:
        """The drafters, for their sizes alone."""
        return [each.outline(self.draft_bits, self._precision) for each in self.checkpoints]

    @property
    def _precision(self) -> mx.Dtype:
        return drafter_dtype(find_parts(self.network).dtype)

    def read(self) -> list[DraftNetwork]:
        """Reads all weights, and gives the drafters."""
        warn_if_too_large(weight_bytes(self.network, *self.outlines))
        # The drafters first, so that their unquantized tensors never sit on top of the model.
        drafters = [each.load(self.draft_bits, self._precision) for each in self.checkpoints]
        if rank := rank_sharing(self.network):
            read_shares(rank)
        mx.eval(self.network.parameters())
        trim_buffer_cache()
        return drafters


def open_models(
    files: TargetFiles,
    draft_models: Sequence[str | Path] | None,
    *,
    draft_bits: Bits = "auto",
    tuned: bool = True,
    dtype: str | mx.Dtype | None = None,
    cache_options: CacheOptions | None = None,
    announce: Callable[[str], None] = _log.info,
    announce_always: Callable[[str], None] = _log.info,
    check_choice: Callable[[nn.Module | None, bool], None] = lambda *_: None,
    pipeline: bool = False,
    **mlx_lm_options: Any,
) -> Opened:
    """Opens the model, its tokenizer and a drafter for each name; with None, a known one if any.

    `check_choice` may refuse before any weights are fetched. It gets the model without its
    weights, if that can be built, and whether there may be a drafter. `cache_options` count in
    the choice of one. With several ranks the model is this rank's share, and a follower does not
    return.
    """
    division = Division(this_rank().group, pipeline) if launched() else None
    followers = followers_working_sets(Machine.here().working_set) if division else []
    if division and division.group.rank():  # only rank 0 drafts
        draft_models, check_choice = [], lambda *_: None
    check_bits(draft_bits)
    wanted_dtype = _parse_dtype(dtype)
    if adapters := mlx_lm_options.get("adapter_path"):
        check_adapter_config(Path(adapters, "adapter_config.json"))
        check_safetensors(Path(adapters, "adapters.safetensors"))
    files.check_values(mlx_lm_options.get("model_config") or {})
    files.check_format()
    names = draft_models or []
    sources = [named_drafter(name, files.repository, files.config, announce) for name in names]
    empty = files.empty_model()
    if division and empty is not None:
        division.check(empty)
    check_choice(empty, draft_models is None or bool(sources))
    if files.repository.folder:
        files.fetch()  # a damaged folder is refused before the drafter is downloaded
    if draft_models is None:
        room = Room(files, draft_bits, cache_options or CacheOptions(), followers, pipeline)
        if found := find_drafter(files.repository, files.config, announce, room.lack, fetch=True):
            sources = [found]
        else:
            check_choice(empty, False)
    repositories = [files.repository, *(source.repository for source in sources)]
    for note in dict.fromkeys(each.note_on_upload for each in repositories):
        if note:
            announce(note)
    if tuned:
        sources = [with_its_adapter(each, files, adapters, announce_always) for each in sources]
    checkpoints = list(map(Checkpoint, sources))

    use_openblas()
    network, tokenizer = open_target(files.fetch(), **mlx_lm_options)
    if wanted_dtype := wanted_dtype or _fastest_dtype(network):
        cast_target(network, wanted_dtype)
    find_vision(network, tokenizer, files.fetch(), files.config)
    opened = Opened(network, tokenizer, checkpoints, draft_bits)
    if not division:
        return opened
    agree_on_files(rank := this_rank(), files.fetch(), adapters, find_parts(network).dtype)
    with rank.watched("slow"):
        opened = _divided(opened, division, files)
    rank.model = opened.network
    if rank.number:
        rank.follow_to_the_end()
    for line in about_division(rank):
        announce_always(line)
    return opened


def _divided(opened: Opened, division: Division, files: TargetFiles) -> Opened:
    room = Machine.here().working_set - weight_bytes(*opened.outlines)
    if division.group.rank() == 0 and (vision := vision_of(opened.network)):
        room -= vision.bytes_for(_IMAGE_TOKENS)
    share = division.share(opened.network, room)
    find_vision(share, opened.tokenizer, files.fetch(), files.config)
    return replace(opened, network=share)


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
