"""The entry point. Nothing here loads MLX before a command runs."""

import io
import os
import sys
import warnings
from argparse import Namespace
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from importlib import import_module

from ..config import as_flag
from ..errors import BadValue, DFlashError, RankFailure
from ..ranks.launcher import launched
from ..system.gpu_errors import GpuError, explaining_gpu_errors
from ..versions import check_versions
from .flags import socket_config
from .logs import LogFile
from .parser import parse

# Their model sits idle between one request and the next.
_WAITING_COMMANDS = ("serve", "chat", "launch")

# macOS unpins wired memory after about two idle seconds, and the next pass waits to pin it again.
_KEEP_WEIGHTS_PINNED = "MLX_METAL_RESIDENCY_REFRESH_INTERVAL_MS", "1000"
# While the display is on, macOS would stop GPU work as long as attention over a long prompt.
_RELAX_WATCHDOG = "AGX_RELAX_CDM_CTXSTORE_TIMEOUT", "1"


def main(argv: Sequence[str] | None = None) -> int:
    args = parse(list(sys.argv[1:] if argv is None else argv))
    _tell_the_driver(*_RELAX_WATCHDOG)
    if args.command in _WAITING_COMMANDS:
        _tell_the_driver(*_KEEP_WEIGHTS_PINNED)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    code = _run(args)
    if ranks := sys.modules.get(f"{__package__}.ranks"):
        ranks.leave(code)
    return code


def _run(args: Namespace) -> int:
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            if place := launched():
                check_versions("mlx", "mlx-lm")
                import_module(".ranks", __package__).take_part(args, place)
            with _log_file_of(args), explaining_gpu_errors():
                check_versions("mlx", "mlx-lm")
                code = import_module(f".{args.command}", __package__).run(args)
    except (DFlashError, GpuError) as error:
        if isinstance(error, BadValue) and error.name in args:
            error = BadValue(as_flag(error.name), error.problem)
        print(f"dflash2: error: {error}", file=sys.stderr)
        return 1
    except RankFailure:  # it has been printed
        return 1
    except KeyboardInterrupt:
        print(file=sys.stderr)
        return 130
    except BrokenPipeError:
        # The reader left, as `head` does. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except OSError as error:  # such as a full disk behind stdout
        print(f"dflash2: error: {error}", file=sys.stderr)
        return 1
    return code or 0


def _log_file_of(args: Namespace) -> AbstractContextManager[None]:
    """It opens first, and the flag needs no settings file, so that any fault can be told there."""
    if args.command != "serve":
        return nullcontext()
    path = args.log_file or socket_config(args).log_file
    return LogFile(path).as_stderr() if path else nullcontext()


def _show_warning(message: Warning | str, *_: object, **__: object) -> None:
    print(f"dflash2: warning: {message}", file=sys.stderr)


def _tell_the_driver(variable: str, value: str) -> None:
    """Sets a variable unless the user has. Call it before MLX is imported: it is read once, when
    the device is made."""
    if variable not in os.environ:
        # C code sees this, but `os.environ` does not, so `dflash2 launch` keeps it from the agent.
        os.putenv(variable, value)
