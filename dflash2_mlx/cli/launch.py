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

from ..agents.finding import Card, running_models, whole_card
from ..agents.given import MODEL, Given, given_to
from ..agents.process import as_script, exit_code, refuse_old_version, started
from ..agents.setup import Server, Setup, rows, setup_for
from ..config import ModelConfig, SocketConfig, as_flag, is_given
from ..errors import DFlashError
from ..server.http.listening import listen, reachable, url_of
from .flags import check_settings, server_config, socket_config
from .logs import LogFile, logged_to

# These say where the server is and what to do with it. All other flags are for starting one.
_OWN_FLAGS = {
    *["command", "agent", "agent_arguments", "print"],
    *["config", "host", "port", "api_key", "model"],
}
_SMALL = "small"  # the name of the model for an agent's small jobs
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
    server = _running_server(args, socket) if socket.port else None
    if args.print:
        server = server or _example_server(socket, server_config(args).default)
        print(as_script(_setup(args.agent, server, Path("$folder"), inherited, given)))
        return 0
    with TemporaryDirectory(prefix="dflash2-") as folder:
        if server is None:
            return _run_with_own_server(args, Path(folder), inherited, given)
        setup = _setup(args.agent, server, Path(folder), inherited, given)
        with started(setup, inherited) as agent:
            return exit_code(agent)


def _running_server(args: Namespace, socket: SocketConfig) -> Server | None:
    address = reachable(socket.host), socket.port, socket.api_key
    if not (cards := running_models(*address, _say)):
        return None
    running = f"A server with {cards[0]['id']} is already running on port {socket.port}"
    for name, value in vars(args).items():
        if name not in _OWN_FLAGS and is_given(value):
            raise DFlashError(
                f"{running}, so {as_flag(name)} has no effect. Drop it, or give another --port."
            )
    by_name = {card["id"]: card for card in cards}
    # The file knows the name of the model that the flag gives by its hub id.
    names = [args.model, next(iter(server_config(args).models))] if args.model else by_name
    if (card := next((by_name[name] for name in names if name in by_name), None)) is None:
        raise DFlashError(
            f"{running}, and it has no {args.model}, so --model has no effect. "
            f"Choose from {', '.join(by_name)}, or give another --port."
        )
    return _server(socket, socket.port, whole_card(*address, card, _say), list(by_name))


def _run_with_own_server(
    args: Namespace, folder: Path, inherited: Mapping[str, str], given: Given
) -> int:
    """The server runs in this process, so its loading shows, and it cannot be left behind."""
    config = server_config(args)
    socket = config.socket
    with listen(socket.host, socket.port) as listener, _log_file(socket) as log:
        from ..server.assembly import loaded_server
        from ..server.dialects.model_cards import model_card
        from .printing import note_small_pair

        check_settings(args)
        note_small_pair(args, config.default)
        with logged_to(log, socket.log_level), loaded_server(config, listener, _say) as pool:
            _say(f"Starting {args.agent}. The server's log is {log.name}")
            card = model_card(pool.catalog.default, pool.catalog).model_dump()
            server = _server(socket, listener.getsockname()[1], card, list(config.models))
            setup = _setup(args.agent, server, folder, inherited, given)
            with started(setup, inherited) as agent, redirect_stderr(log):

                def stop_with_the_agent() -> None:
                    agent.wait()
                    pool.stop()

                threading.Thread(target=stop_with_the_agent, daemon=True).start()
                pool.run()
                return exit_code(agent)


def _log_file(socket: SocketConfig) -> Any:
    """Lines on the terminal would break the agent's screen. Only the user can read the file."""
    if socket.log_file:
        return LogFile(socket.log_file)
    return NamedTemporaryFile(
        "w", buffering=1, encoding="utf-8", prefix="dflash2-", suffix=".log", delete=False
    )


def _server(socket: SocketConfig, port: int, card: Card, names: list[str]) -> Server:
    """`card` is that of the agent's model, and `names` are all the server's, the default first."""
    return Server(
        reachable(socket.host),
        url_of(reachable(socket.host), port),
        socket.api_key,
        card["max_context"],
        card["reasoning_efforts"],
        card["default_reasoning_effort"],
        card["reads_images"],
        MODEL if card["id"] == names[0] else card["id"],
        _small_model(card) if _SMALL in names and card["id"] != _SMALL else None,
    )


def _small_model(main: Card) -> str | None:
    """If the two could not stay loaded together, each title would push the main model out."""
    if _SMALL in (main.get("fits_beside") or ()):
        return _SMALL
    _say(f"dflash2: {_SMALL} is not known to fit beside {main['id']}, so it gets no small jobs.")
    return None


def _example_server(socket: SocketConfig, config: ModelConfig) -> Server:
    _say(
        f"No server is on port {socket.port}, so the context and the efforts are examples. "
        "Start `dflash2 serve` to see your model's."
    )
    host, context = reachable(socket.host), config.max_context or _EXAMPLE_CONTEXT
    url, efforts = url_of(host, socket.port), ["none", "low", "medium", "xhigh"]
    return Server(host, url, socket.api_key, context, efforts, config.reasoning_effort)


def _setup(
    agent: str, server: Server, folder: Path, inherited: Mapping[str, str], given: Given
) -> Setup:
    if server.max_context < _LEAST_USEFUL_CONTEXT:
        _say(
            f"dflash2: warning: The context holds {server.max_context:,} tokens, and an agent's "
            "first prompt can have 20,000. Use a larger --model or --max-context."
        )
    setup = setup_for(agent, server, folder, inherited, given)
    if setup.withheld:
        _say(
            f"dflash2: To keep {agent} on this server, it does not get {', '.join(setup.withheld)}."
        )
    return setup


def _say(text: str) -> None:
    print(text, file=sys.stderr)
