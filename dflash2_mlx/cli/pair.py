"""Loading the models that the flags name, and saying what was chosen."""

from argparse import Namespace
from typing import Any

import mlx.nn as nn

from ..drafter.checkpoint import Bits
from ..errors import DFlashError
from ..loading.load import Loaded, load_pair
from ..loading.pairing import SMALL_MODEL
from ..target.caches.options import CacheOptions, check_cache
from .options import refuse_typed, spelled_as_flags
from .output import note

_BITS: dict[str | None, Bits] = {None: "auto", "4": 4, "8": 8, "none": None}
_REAL_PAIR = "--model mlx-community/Qwen3.8-27B-4bit --draft-model incoai/Qwen3.8-27B-DFlash2"


def load_from_flags(
    args: Namespace,
    cache_options: CacheOptions | None = None,
    tokenizer_config: dict[str, Any] | None = None,
) -> Loaded:
    if args.model is None:
        command = f"dflash2 {args.command} {_REAL_PAIR}"
        command += " --prompt Hello" if args.command == "generate" else ""
        note(args, f"Using the small pair, {SMALL_MODEL}. For the real one: {command}")
    plain = vars(args).get("no_draft", False)

    def check_choice(empty: nn.Module | None, has_drafter: bool) -> None:
        if empty is not None:
            with spelled_as_flags(args):
                check_cache(empty, cache_options or CacheOptions())
        if not has_drafter and not plain:
            _explain_no_drafter(args)

    loaded = load_pair(
        SMALL_MODEL if args.model is None else args.model,
        False if plain else args.draft_model,
        draft_bits=_BITS[args.draft_bits],
        dtype=args.dtype,
        announce=lambda choice: note(args, choice) if args.model else None,
        check_choice=check_choice,
        adapter_path=args.adapter_path,
        tokenizer_config=tokenizer_config,
        model_config={"quantize_activations": True} if args.quantize_activations else None,
        trust_remote_code=args.trust_remote_code,
    )
    if not any(isinstance(module, nn.QQLinear) for module in loaded.model.modules()):
        refuse_typed(args, ["quantize_activations"], "needs a model in nvfp4 or mxfp8")
    return loaded


def _explain_no_drafter(args: Namespace) -> None:
    if args.command == "bench":
        raise DFlashError("The benchmark needs a drafter. Name one with --draft-model.")
    unusable = ["draft_bits", "proposal"]
    if args.block_size not in (None, "auto", 1) or args.num_draft_tokens:
        unusable += ["block_size", "num_draft_tokens"]
    refuse_typed(args, unusable, "needs a drafter, named with --draft-model")
    note(args, "Decoding plainly. Name a drafter with --draft-model; `dflash2 models` lists some.")
