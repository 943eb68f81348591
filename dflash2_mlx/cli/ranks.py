"""A command that `mlx.launch` has started on several ranks. Only rank 0 runs it."""

from argparse import Namespace
from importlib import import_module

from ..config import ModelConfig
from ..errors import DFlashError
from ..loaded import open_networks
from ..ranks.agreement import agree_on_flags
from ..ranks.joining import JOIN_SECONDS
from ..ranks.launcher import Place
from ..ranks.rank import joined_rank, this_rank
from .flags import config_of, model_config, server_config
from .printing import note

_SHARING_A_MODEL = ("generate", "chat", "serve", "bench")


def take_part(args: Namespace, place: Place) -> None:
    """Joins the others, before any port is bound. On a follower it never returns."""
    if args.command == "doctor":
        _await_measuring()
        return
    if args.command not in _SHARING_A_MODEL:
        raise DFlashError(
            f"`dflash2 {args.command}` does not run on several ranks. Run it without mlx.launch."
        )
    if not place.rank:  # the alarm that ends this wait cannot say why
        note(args, f"Waiting up to {JOIN_SECONDS} seconds for the other ranks.")
    rank = this_rank()
    if not rank.number:
        rank.config = _config(args)
        agree_on_flags(rank, args.command, rank.config)
        return
    with rank.following():
        rank.config = _config(args)
        agree_on_flags(rank, args.command, rank.config)
        if args.command in ("serve", "bench"):
            import_module("..server.assembly", __package__)  # it has orders of its own
        open_networks(rank.config, [], lambda _: None)


def leave(code: int) -> None:
    if rank := joined_rank():
        rank.leave(code)


def _await_measuring() -> None:
    if (rank := this_rank()).number:
        with rank.following():
            import_module("..tools.link_speed", __package__)  # for its order
            rank.follow_to_the_end()


def _config(args: Namespace) -> ModelConfig:
    if args.command == "serve":
        return server_config(args).default
    if args.command == "bench":
        return config_of(ModelConfig, args, draft_model=None, block_size=None, max_tokens=None)
    if vars(args).get("prompt_cache_file"):
        raise DFlashError("--prompt-cache-file cannot be shared among several ranks. Drop it.")
    if vars(args).get("prompt") == "-":
        raise DFlashError(
            "--prompt - would wait for ever, as mlx.launch never ends its input. Give the text."
        )
    return model_config(args)
