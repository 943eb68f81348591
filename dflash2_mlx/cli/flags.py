"""From parsed flags to configs. Nothing here imports MLX."""

import os
from argparse import Namespace
from collections.abc import Iterable
from inspect import signature
from itertools import chain
from typing import Any, TypeVar

from ..config import (
    KEY_VARIABLE,
    SMALL_MODEL,
    ModelConfig,
    ServerConfig,
    SocketConfig,
    refuse_given,
)
from ..errors import DFlashError

Config = TypeVar("Config")


def config_of(kind: type[Config], args: Namespace, **instead: Any) -> Config:
    """A config with each field from the flag of its name. It has the defaults for the rest."""
    values = vars(args) | instead
    names = (name for name in signature(kind).parameters if values.get(name) is not None)
    return kind(**{name: values[name] for name in names})


def model_config(args: Namespace, **instead: Any) -> ModelConfig:
    if args.pipeline:
        raise DFlashError("--pipeline is not supported: the model runs on one machine. Drop it.")
    if "image" in args and not args.image:
        refuse_typed(args, ["max_image_pixels"], "has no use without --image")
    return config_of(ModelConfig, args, **instead)


def socket_config(args: Namespace) -> SocketConfig:
    key = os.environ.get(KEY_VARIABLE) if args.api_key is None else args.api_key
    origins = tuple(chain.from_iterable(args.allowed_origins or ()))
    return config_of(SocketConfig, args, api_key=key, allowed_origins=origins)


def server_config(args: Namespace) -> ServerConfig:
    name = os.fsencode(args.model or SMALL_MODEL).decode(errors="replace")
    return ServerConfig(socket_config(args), {name: model_config(args)}, ModelConfig())


def refuse_typed(args: Namespace, names: Iterable[str], reason: str) -> None:
    refuse_given(vars(args), names, reason)
