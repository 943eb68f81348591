"""The entry point. Nothing here loads MLX before a command runs."""

import io
import os
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module

from ..config import as_flag
from ..errors import BadValue, DFlashError
from ..versions import check_versions
from .parser import parse

# Their model sits idle between one request and the next.
_WAITING_COMMANDS = ("serve", "chat", "launch")

_PIN_VARIABLE = "MLX_METAL_RESIDENCY_REFRESH_INTERVAL_MS"
# macOS unpins wired memory after about two idle seconds, and the next pass waits to pin it again.
_PIN_INTERVAL_MS = 1000


def main(argv: Sequence[str] | None = None) -> int:
    args = parse(list(sys.argv[1:] if argv is None else argv))
    if args.command in _WAITING_COMMANDS:
        _keep_weights_resident()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            check_versions("mlx", "mlx-lm")
            code = import_module(f".{args.command}", __package__).run(args)
    except DFlashError as error:
        if isinstance(error, BadValue) and error.name in args:
            error = BadValue(as_flag(error.name), error.problem)
        print(f"dflash2: error: {error}", file=sys.stderr)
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


def _show_warning(message: Warning | str, *_: object, **__: object) -> None:
    print(f"dflash2: warning: {message}", file=sys.stderr)


def _keep_weights_resident() -> None:
    """Has MLX renew its pins while a Mac's GPU is idle, unless the user has set an interval.

    Call it before MLX is imported: MLX reads the variable once, when it makes the device.
    """
    if _PIN_VARIABLE not in os.environ:
        # MLX sees this, but `os.environ` does not, so `dflash2 launch` keeps it from the agent.
        os.putenv(_PIN_VARIABLE, str(_PIN_INTERVAL_MS))
