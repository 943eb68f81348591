"""Flags to the library's options: typed flags first, then the model's own defaults."""

import re
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields
from typing import Any

from mlx_lm.tokenizer_utils import TokenizerWrapper

from ..chat.images import SentImage
from ..chat.reasoning import ReasoningRules
from ..chat.template import ChatTemplate, check_variables
from ..checks import whole_number
from ..decoding.decoder import Decoder
from ..decoding.settings import Settings, requested_block_size
from ..errors import DFlashError, warn
from ..images.reader import ImageReader
from ..images.sources import file_bytes
from ..loading.defaults import model_defaults, settings_from
from ..loading.target_files import TargetFiles
from ..target.options import CacheOptions

_NEEDED_BY = {
    "temp": ["top_p", "top_k", "min_p", "xtc_probability", "seed"],
    "min_p": ["min_tokens_to_keep"],
    "xtc_probability": ["xtc_threshold"],
    "repetition_penalty": ["repetition_context_size"],
    "presence_penalty": ["presence_context_size"],
    "frequency_penalty": ["frequency_context_size"],
}


def check_flags(args: Namespace) -> None:
    """Refuses all that can be refused without a model."""
    if args.command in ("generate", "chat") and not args.image:
        refuse_typed(args, ["max_image_pixels"], "has no use without --image")
    if args.pipeline:
        raise DFlashError("--pipeline is not supported: the model runs on one machine. Drop it.")
    if args.kv_bits is None:
        refuse_typed(args, ["kv_group_size", "quantized_kv_start"], "needs --kv-bits")
    if args.no_draft:
        refuse_typed(args, ["draft_bits", "proposal"], "has no use with --no-draft")
    if args.proposal == "copy":
        refuse_typed(args, ["draft_model", "draft_bits"], "has no use with --proposal copy")
    check_variables(args.chat_template_config or {})
    with spelled_as_flags(args):
        if args.reasoning_budget not in (None, -1):
            whole_number("reasoning_budget, unless -1 for no limit,", args.reasoning_budget, 0)
        if args.max_image_pixels is not None:
            whole_number("max_image_pixels", args.max_image_pixels, 0)
        block_size = requested_block_size(args.block_size, args.num_draft_tokens)
        settings_from(_typed(args) | {"block_size": block_size})
    cache_options(args)


def refuse_typed(args: Namespace, names: list[str], reason: str) -> None:
    for name in names:
        if (value := vars(args).get(name)) is not None and value is not False:
            raise DFlashError(f"{_flag(name)} {reason}. Drop it.")


@contextmanager
def spelled_as_flags(args: Namespace) -> Iterator[None]:
    """Rewrites the library's errors, which name its arguments, to name the flags."""
    try:
        yield
    except DFlashError as error:
        names = "|".join(name for name in vars(args) if "_" in name or name in ("temp", "seed"))
        message = re.sub(rf"\b({names})\b", lambda name: _flag(name[0]), str(error))
        raise DFlashError(message) from None


def cache_options(args: Namespace) -> CacheOptions:
    with spelled_as_flags(args):
        names = {field.name for field in fields(CacheOptions)}
        return CacheOptions(**{name: v for name, v in _typed(args).items() if name in names})


def template_variables(args: Namespace) -> dict[str, Any]:
    effort = {"reasoning_effort": args.reasoning_effort} if args.reasoning_effort else {}
    return (args.chat_template_config or {}) | effort


def image_files(args: Namespace) -> list[SentImage]:
    """The files of `--image`. They are read before the model is, and only once."""
    return [SentImage(path, file_bytes(path)) for path in args.image or ()]


def image_reader(args: Namespace, decoder: Decoder) -> ImageReader:
    return ImageReader(decoder.vision, args.max_image_pixels)


def chat_template(
    args: Namespace, decoder: Decoder, tokenizer: TokenizerWrapper, files: TargetFiles
) -> ChatTemplate:
    images = image_reader(args, decoder)
    template = ChatTemplate(tokenizer, template_variables(args), files.context_limit, images)
    check_effort(args, template)
    return template


def check_effort(args: Namespace, template: ChatTemplate) -> None:
    if args.reasoning_effort and not (template.effort.switch or template.effort.dial):
        refuse_typed(args, ["reasoning_effort"], "needs a model whose template takes one")


def reasoning_rules(args: Namespace) -> ReasoningRules:
    budget = None if args.reasoning_budget == -1 else args.reasoning_budget
    return ReasoningRules(budget, closes_at_end_token=not args.allow_end_in_reasoning)


def generation_settings(
    args: Namespace, decoder: Decoder, tokenizer: TokenizerWrapper, files: TargetFiles
) -> Settings:
    values = generation_values(args, decoder, tokenizer, files)
    _warn_of_idle_flags(args, values)
    decoder.check(settings := settings_from(values))
    return settings


def generation_values(
    args: Namespace, decoder: Decoder, tokenizer: TokenizerWrapper, files: TargetFiles
) -> dict[str, Any]:
    """The model's defaults under the typed flags. The tokenizer gets its extra end tokens."""
    for token in args.extra_eos_token or ():
        _add_end_token(tokenizer, token)
    block_size = requested_block_size(args.block_size, args.num_draft_tokens)
    values = model_defaults(files.fetch()) | _typed(args)
    values["block_size"] = block_size if decoder.drafter or args.proposal == "copy" else 1
    values["end_tokens"] = frozenset(tokenizer.eos_token_ids)
    # As in mlx-lm, XTC never excludes a line break or an end token.
    values["xtc_special_tokens"] = [*tokenizer.encode("\n"), *tokenizer.eos_token_ids]
    return values


def _warn_of_idle_flags(args: Namespace, values: dict[str, Any]) -> None:
    """Warns of flags that have no effect, given the model's defaults too."""
    for needed, names in _NEEDED_BY.items():
        for name in names:
            if vars(args)[name] and not values.get(needed):
                warn(f"{_flag(name)} has no effect unless {_flag(needed)} is above 0.")


def _add_end_token(tokenizer: TokenizerWrapper, token: str) -> None:
    is_id = token.isdecimal() and int(token) < len(tokenizer)
    ids = [int(token)] if is_id else tokenizer.encode(token, add_special_tokens=False)
    if len(ids) != 1 and token in (vocabulary := tokenizer.get_vocab()):
        ids = [vocabulary[token]]
    if len(ids) != 1:
        raise DFlashError(f"--extra-eos-token {token!r} is not one token of this model. Check it.")
    tokenizer.eos_token_ids.add(ids[0])


def _typed(args: Namespace) -> dict[str, Any]:
    return {name: value for name, value in vars(args).items() if value is not None}


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")
