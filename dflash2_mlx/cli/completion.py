"""`dflash2 completion`"""

from argparse import Action, ArgumentParser, Namespace
from collections.abc import Iterator

import shtab

from .parser import build_parser

_PATH_METAVARS = ("FILE", "PATH", "DIR", "JINJA")
_MAY_BE_PATHS = ("model", "draft_model", "adapter_path", "hf_path", "mlx_path")


def run(args: Namespace) -> None:
    parser = build_parser()
    for flag in _flags(parser):
        if flag.option_strings and (flag.metavar in _PATH_METAVARS or flag.dest in _MAY_BE_PATHS):
            flag.complete = shtab.FILE  # type: ignore[attr-defined]
    print(shtab.complete(parser, args.shell))


def _flags(parser: ArgumentParser) -> Iterator[Action]:
    """Its own, and those of its commands."""
    for flag in parser._actions:
        yield flag
        if isinstance(flag.choices, dict):
            for command in flag.choices.values():
                yield from _flags(command)
