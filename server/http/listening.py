"""The server's socket. This imports nothing slow, so that a busy port is reported at once."""

import errno
import re
import socket
import sys
from ipaddress import ip_address

from dflash2_mlx.errors import DFlashError

_EVERYWHERE, _LOOPBACK = "0.0.0.0", "127.0.0.1"
_LOOPBACK_OF = {_EVERYWHERE: _LOOPBACK, "": _LOOPBACK, "::": "::1"}
_HOST = re.compile(r"(?:\[([0-9a-f:.]+)\]|([a-z0-9_.-]+?)\.?)(?::[0-9]+)?")


def listen(host: str, port: int) -> socket.socket:
    try:
        # IPv4 first: most clients that are given `localhost` try it.
        family, _, _, _, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
        if sys.platform == "darwin" and address[0] in (_EVERYWHERE, _LOOPBACK):
            # There a wildcard and a single address may share a port, and one hides the other.
            for other in (_EVERYWHERE, _LOOPBACK):
                _bound(family, (other, port)).close()
        return _bound(family, address, listening=True)
    except (OSError, UnicodeError) as error:
        if isinstance(error, OSError) and error.errno == errno.EADDRINUSE:
            message = f"Port {port} is in use. Stop what is using it, or give another --port."
        else:
            message = f"Cannot listen on {host!r}, port {port}: {error}. Check --host and --port."
        raise DFlashError(message) from None


def is_loopback(listener: socket.socket) -> bool:
    return ip_address(listener.getsockname()[0]).is_loopback


def reachable(host: str) -> str:
    """Where a client on this machine finds a server that listens on `host`."""
    return _LOOPBACK_OF.get(host, host)


def base_url(listener: socket.socket) -> str:
    return url_of(*listener.getsockname()[:2])


def url_of(host: str, port: int) -> str:
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def host_name(host: str) -> str:
    """The host in `text` without its port, or "" if it is no host."""
    match = _HOST.fullmatch(host.lower())
    return match[1] or match[2] if match else ""


def _bound(family: int, address: tuple, listening: bool = False) -> socket.socket:
    # Only if the protocol is named does asyncio turn off Nagle's delay, which holds tokens back.
    listener = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
        if listening:
            listener.listen()
    except OSError:
        listener.close()
        raise
    return listener
