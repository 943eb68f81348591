"""Loading the models that the flags name, and saying what was chosen."""

import re
from argparse import Namespace
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.tokenizer_utils import TokenizerWrapper

from ..decoding.decoder import Decoder
from ..decoding.settings import requested_block_size
from ..drafter.formats.checkpoint import Bits
from ..drafter.network import DraftNetwork
from ..errors import DFlashError
from ..loading.load import load_models
from ..loading.pairing import SMALL_MODEL
from ..loading.target_files import TargetFiles
from ..target.options import CacheOptions, check_cache
from ..target.parts import find_parts
from .options import refuse_typed, spelled_as_flags
from .output import note

_BITS: dict[str | None, Bits] = {None: "auto", "4": 4, "8": 8, "none": None}
_REAL_PAIR = "--model mlx-community/Qwen3.8-27B-4bit --draft-model incoai/Qwen3.8-27B-DFlash2"


def load_from_flags(
    args: Namespace,
    cache_options: CacheOptions | None = None,
    tokenizer_config: dict[str, Any] | None = None,
) -> tuple[Decoder, TokenizerWrapper, TargetFiles]:
    """Loads the models that the flags name.

    Where no drafter is known, this also settles `--proposal`.
    """
    names = [] if args.draft_model is None else [args.draft_model]
    model, tokenizer, drafters, files = load_networks(args, names, cache_options, tokenizer_config)
    decoder = Decoder(model, drafters[0] if drafters else None)
    if _wants_drafter(args) and not drafters:
        _draft_from_the_context(args, decoder)
    return decoder, tokenizer, files


def load_networks(
    args: Namespace,
    drafter_names: list[str],
    cache_options: CacheOptions | None = None,
    tokenizer_config: dict[str, Any] | None = None,
) -> tuple[nn.Module, TokenizerWrapper, list[DraftNetwork], TargetFiles]:
    """Loads the model and the named drafters. With no names, a known drafter if there is one."""
    if args.model is None:
        command = f"dflash2 {args.command} {_REAL_PAIR}"
        command += " --prompt Hello" if args.command == "generate" else ""
        note(args, f"Using the small pair, {SMALL_MODEL}. For the real one: {command}")

    def check_choice(empty: nn.Module | None, has_drafter: bool) -> None:
        if empty is not None:
            with spelled_as_flags(args):
                check_cache(empty, cache_options or CacheOptions())
        if _wants_drafter(args) and not has_drafter:
            _refuse_what_needs_a_drafter(args)

    files = TargetFiles(SMALL_MODEL if args.model is None else args.model)
    model, tokenizer, drafters = load_models(
        files,
        (drafter_names or None) if _wants_drafter(args) else [],
        draft_bits=_BITS[args.draft_bits],
        dtype=args.dtype,
        cache_options=cache_options,
        announce=lambda choice: note(args, choice) if args.model else None,
        check_choice=check_choice,
        adapter_path=args.adapter_path,
        tokenizer_config=tokenizer_config,
        model_config={"quantize_activations": True} if args.quantize_activations else None,
        trust_remote_code=args.trust_remote_code,
    )
    if not any(isinstance(module, nn.QQLinear) for module in model.modules()):
        refuse_typed(args, ["quantize_activations"], "needs a model in nvfp4 or mxfp8")
    _suggest_float16(args, find_parts(model).dtype)
    return model, tokenizer, drafters, files


def _wants_drafter(args: Namespace) -> bool:
    return not vars(args).get("no_draft") and vars(args).get("proposal") != "copy"


def _suggest_float16(args: Namespace, dtype: mx.Dtype) -> None:
    if args.dtype is not None or dtype != mx.bfloat16:
        return
    if chip := re.match(r"Apple M[12]\b", str(mx.device_info().get("device_name"))):
        note(
            args,
            f"The model is in bfloat16, which the {chip[0]} has no hardware for. "
            "Try --dtype float16: it should be faster, above all on long prompts.",
        )


def _refuse_what_needs_a_drafter(args: Namespace) -> None:
    refuse_typed(args, ["draft_bits", "proposal"], "needs a drafter, named with --draft-model")
    if args.command != "bench" or args.passes is not None:
        return
    if not set(args.loops or ["auto"]) <= {"plain", "copy"}:
        other = "" if args.clients or args.server else ", or use --loops plain copy"
        raise DFlashError(f"The benchmark needs a drafter. Name one with --draft-model{other}.")


def _draft_from_the_context(args: Namespace, decoder: Decoder) -> None:
    block_size = requested_block_size(args.block_size, args.num_draft_tokens)
    if block_size == 1:
        return
    if block_size == "auto" and (fault := decoder.target.verdicts.fault):
        note(args, f"Decoding plainly, as this model cannot verify drafts: {fault}.")
        return
    args.proposal = "copy"
    note(
        args,
        "No drafter is known for this model, so drafts are copied from the context. "
        "Name one with --draft-model; `dflash2 models` lists some.",
    )
