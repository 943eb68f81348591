"""Asking the running server that a command's flags and the settings file name."""

from argparse import Namespace
from typing import Any

from ..agents.finding import ask_server, too_old
from ..errors import DFlashError
from ..server.http.listening import reachable, url_of
from .flags import socket_config


class Starting(DFlashError):
    """The server is still loading its first model."""


def ask(args: Namespace, path: str, body: Any = None) -> dict[str, Any]:
    socket = socket_config(args)
    if not (port := socket.port):
        raise DFlashError("Port 0 names no server. Give the --port that the server printed.")
    host = reachable(socket.host)
    match answer := ask_server(host, port, socket.api_key, path, body):
        case None:
            raise DFlashError(
                f"No server runs at {url_of(host, port)}. "
                "Start one with `dflash2 serve`, or give its --host and --port."
            )
        case {"error": {"code": "not_found"}}:
            raise too_old(port)
        case {"error": {"code": "loading", "message": str(message)}}:
            raise Starting(message)
        case {"error": {"message": str(message)}}:
            raise DFlashError(message)
    return answer
