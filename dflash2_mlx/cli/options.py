"""Flags to the library's options: typed flags first, then the model's own defaults."""

import re
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields
from inspect import signature
from pathlib import Path
from typing import Any

from ..decoding.settings import Settings, requested_block_size
from ..errors import DFlashError, warn
from ..loading.load import Loaded
from ..sampling.processors import make_logits_processors
from ..sampling.sampler import make_sampler
from ..system.files import read_json
from ..target.caches.options import CacheOptions

_FROM_GENERATION_CONFIG = {
    "temperature": "temp",
    "top_p": "top_p",
    "top_k": "top_k",
    "min_p": "min_p",
    "repetition_penalty": "repetition_penalty",
    "presence_penalty": "presence_penalty",
    "frequency_penalty": "frequency_penalty",
}
_NEEDED_BY = {
    "temp": ["top_p", "top_k", "min_p", "xtc_probability", "seed"],
    "min_p": ["min_tokens_to_keep"],
    "xtc_probability": ["xtc_threshold"],
    "repetition_penalty": ["repetition_context_size"],
    "presence_penalty": ["presence_context_size"],
    "frequency_penalty": ["frequency_context_size"],
}


def check_flags(args: Namespace) -> None:
    """All that can be refused without a model."""
    if args.image:
        raise DFlashError("--image is not supported: this is a text engine. Use mlx_lm.generate.")
    if args.pipeline:
        raise DFlashError("--pipeline is not supported: the model runs on one machine. Drop it.")
    if args.kv_bits is None:
        refuse_typed(args, ["kv_group_size", "quantized_kv_start"], "needs --kv-bits")
    if args.no_draft:
        refuse_typed(args, ["draft_bits", "proposal"], "has no use with --no-draft")
    with spelled_as_flags(args):
        block_size = requested_block_size(args.block_size, args.num_draft_tokens)
        settings_from(_typed(args) | {"block_size": block_size})
    cache_options(args)


def refuse_typed(args: Namespace, names: list[str], reason: str) -> None:
    for name in names:
        if (value := vars(args).get(name)) is not None and value is not False:
            raise DFlashError(f"{_flag(name)} {reason}. Drop it.")


@contextmanager
def spelled_as_flags(args: Namespace) -> Iterator[None]:
    """The library's errors name its arguments; the user typed flags."""
    try:
        yield
    except DFlashError as error:
        names = "|".join(name for name in vars(args) if "_" in name or name in ("temp", "seed"))
        message = re.sub(rf"\b({names})\b", lambda name: _flag(name[0]), str(error))
        raise DFlashError(message) from None


def cache_options(args: Namespace) -> CacheOptions:
    with spelled_as_flags(args):
        return CacheOptions(**_among(_typed(args), [field.name for field in fields(CacheOptions)]))


def generation_settings(args: Namespace, loaded: Loaded) -> Settings:
    values = generation_values(args, loaded)
    _warn_of_idle_flags(args, values)
    return settings_from(values)


def generation_values(args: Namespace, loaded: Loaded) -> dict[str, Any]:
    """Also gives the tokenizer its extra end tokens."""
    tokenizer = loaded.tokenizer
    for token in args.extra_eos_token or ():
        _add_end_token(loaded, token)
    block_size = requested_block_size(args.block_size, args.num_draft_tokens)
    values = _model_defaults(loaded.folder / "generation_config.json") | _typed(args)
    values["block_size"] = block_size if loaded.drafter else 1
    values["end_tokens"] = frozenset(tokenizer.eos_token_ids)
    # As in mlx-lm, XTC never excludes a line break or an end token.
    values["xtc_special_tokens"] = [*tokenizer.encode("\n"), *tokenizer.eos_token_ids]
    return values


def _warn_of_idle_flags(args: Namespace, values: dict[str, Any]) -> None:
    """Whether one has an effect depends on the model's defaults too."""
    for needed, names in _NEEDED_BY.items():
        for name in names:
            if vars(args)[name] and not values.get(needed):
                warn(f"{_flag(name)} has no effect unless {_flag(needed)} is above 0.")


def settings_from(values: dict[str, Any]) -> Settings:
    return Settings(
        sampler=make_sampler(**_among(values, list(signature(make_sampler).parameters))),
        processors=make_logits_processors(
            **_among(values, list(signature(make_logits_processors).parameters))
        ),
        **_among(
            values, ["block_size", "proposal", "max_tokens", "end_tokens", "prefill_step_size"]
        ),
    )


def _model_defaults(path: Path) -> dict[str, Any]:
    config = read_json(path) if path.exists() else {}
    values = {
        name: config[key]
        for key, name in _FROM_GENERATION_CONFIG.items()
        if config.get(key) is not None
    }
    if config.get("do_sample") is not None:
        values["temp"] = values.get("temp", 1.0) if config["do_sample"] else 0.0
    try:
        settings_from(values)
    except DFlashError as error:
        raise DFlashError(f"{path}: {error}") from None
    return values


def _add_end_token(loaded: Loaded, token: str) -> None:
    tokenizer = loaded.tokenizer
    is_id = token.isdecimal() and int(token) < len(tokenizer)
    ids = [int(token)] if is_id else tokenizer.encode(token, add_special_tokens=False)
    if len(ids) != 1 and token in (vocabulary := tokenizer.get_vocab()):
        ids = [vocabulary[token]]
    if len(ids) != 1:
        raise DFlashError(f"--extra-eos-token {token!r} is not one token of this model. Check it.")
    tokenizer.eos_token_ids.add(ids[0])


def _typed(args: Namespace) -> dict[str, Any]:
    return {name: value for name, value in vars(args).items() if value is not None}


def _among(values: dict[str, Any], names: list[str]) -> dict[str, Any]:
    return {name: values[name] for name in names if name in values}


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")
