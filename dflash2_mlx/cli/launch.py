"""`dflash2 launch`: finds the server or starts one, and runs an agent against it."""

import os
import shutil
import sys
import threading
from argparse import Namespace
from collections.abc import Mapping
from contextlib import redirect_stderr
from pathlib import Path
from tempfile import NamedTemporaryFile, TemporaryDirectory
from typing import Any

from ..agents.finding import running_model
from ..agents.given import Given, given_to
from ..agents.process import as_script, exit_code, refuse_old_version, started
from ..agents.setup import Server, Setup, rows, setup_for
from ..config import as_flag
from ..errors import DFlashError
from ..server.http.listening import listen, url_of
from .flags import server_config, socket_config
from .parser import build_parser

# These say where the server is and what to do with it. All other flags are for starting one.
_OWN_FLAGS = {"config", "host", "port", "api_key", "print", "agent_arguments"}
_LOOPBACK_OF = {"0.0.0.0": "127.0.0.1", "::": "::1", "": "127.0.0.1"}
_EXAMPLE_CONTEXT = 131_072
_LEAST_USEFUL_CONTEXT = 32_000


def run(args: Namespace) -> int:
    inherited = dict(os.environ)  # before MLX's and the hub's libraries add to it
    row = rows()[args.agent]
    given = given_to(args.agent, row, args.agent_arguments, inherited)
    if not args.print:
        if not shutil.which(args.agent):
            raise DFlashError(f"{args.agent} is not installed. Install it with: {row['install']}")
        refuse_old_version(args.agent, row, inherited)
    socket = socket_config(args)
    args.host, args.port = socket.host, socket.port
    card = running_model(_host(args), args.port, socket.api_key, _say) if args.port else None
    if card:
        _refuse_server_flags(args, card["id"])
    if args.print:
        _print_setup(args, card, inherited, given)
        return 0
    with TemporaryDirectory(prefix="dflash2-") as folder:
        if card is None:
            return _run_with_own_server(args, Path(folder), inherited, given)
        setup = _setup(args, args.port, card, Path(folder), inherited, given)
        with started(setup, inherited) as agent:
            return exit_code(agent)


def _run_with_own_server(
    args: Namespace, folder: Path, inherited: Mapping[str, str], given: Given
) -> int:
    """The server runs in this process, so its loading shows, and it cannot be left behind."""
    config = server_config(args)
    with listen(args.host, args.port) as listener, _log_file() as log:
        from ..server.assembly import loaded_server
        from ..server.dialects.model_cards import model_card
        from .printing import note_small_pair

        note_small_pair(args, config.default)
        with loaded_server(config, listener, log, _say) as pool:
            _say(f"Starting {args.agent}. The server's log is {log.name}")
            card = model_card(pool.catalog.default, pool.catalog).model_dump()
            port = listener.getsockname()[1]
            setup = _setup(args, port, card, folder, inherited, given)
            with started(setup, inherited) as agent, redirect_stderr(log):

                def stop_with_the_agent() -> None:
                    agent.wait()
                    pool.stop()

                threading.Thread(target=stop_with_the_agent, daemon=True).start()
                pool.run()
                return exit_code(agent)


def _log_file() -> Any:
    """Lines on the terminal would break the agent's screen. Only the user can read the file."""
    return NamedTemporaryFile(
        "w", buffering=1, encoding="utf-8", prefix="dflash2-", suffix=".log", delete=False
    )


def _setup(
    args: Namespace,
    port: int,
    card: dict[str, Any],
    folder: Path,
    inherited: Mapping[str, str],
    given: Given,
) -> Setup:
    host, context = _host(args), card["max_context"]
    if context < _LEAST_USEFUL_CONTEXT:
        _say(
            f"dflash2: warning: The context holds {context:,} tokens, and an agent's first prompt "
            "can have 20,000. Use a larger --model or --max-context."
        )
    efforts, default = card["reasoning_efforts"], card["default_reasoning_effort"]
    server = Server(
        host,
        url_of(host, port),
        socket_config(args).api_key,
        context,
        efforts,
        default,
        card["reads_images"],
    )
    setup = setup_for(args.agent, server, folder, inherited, given)
    if setup.withheld:
        _say(
            f"dflash2: To keep {args.agent} on this server, it does not get "
            f"{', '.join(setup.withheld)}."
        )
    return setup


def _print_setup(
    args: Namespace, card: dict[str, Any] | None, inherited: Mapping[str, str], given: Given
) -> None:
    if card is None:
        _say(
            f"No server is on port {args.port}, so the context and the efforts are examples. "
            "Start `dflash2 serve` to see your model's."
        )
        card = {
            "max_context": args.max_context or _EXAMPLE_CONTEXT,
            "reasoning_efforts": ["none", "low", "medium", "xhigh"],
            "default_reasoning_effort": args.reasoning_effort,
            "reads_images": False,
        }
    print(as_script(_setup(args, args.port, card, Path("$folder"), inherited, given)))


def _refuse_server_flags(args: Namespace, served_name: str) -> None:
    """A server that is already running would not honour them."""
    defaults = vars(build_parser().parse_args(["launch", args.agent]))
    for name, value in vars(args).items():
        is_served = name == "model" and value == served_name
        if name not in _OWN_FLAGS and value != defaults[name] and not is_served:
            raise DFlashError(
                f"A server with {served_name} is already running on port {args.port}, so "
                f"{as_flag(name)} has no effect. Drop it, or give another --port."
            )


def _host(args: Namespace) -> str:
    return _LOOPBACK_OF.get(args.host, args.host)


def _say(text: str) -> None:
    print(text, file=sys.stderr)
