"""Asking a port whether our server is there, and what it has loaded."""

import json
import time
from contextlib import closing
from http.client import HTTPConnection, HTTPException
from typing import Any

from ..config import Say
from ..errors import DFlashError

_ANSWER_SECONDS, _POLL_SECONDS = 30, 0.5


def running_model(host: str, port: int, key: str | None, say: Say) -> dict[str, Any] | None:
    """The card of the server's model, once that is loaded. None if nothing listens there."""
    try:
        _await_health(host, port, say)  # first, so that no other program is sent the key
        match _get(host, port, "/v1/models", key):
            case {"data": [{"reasoning_efforts": list(), "reads_images": bool()} as card]}:
                return card
            case {"error": {"code": "invalid_api_key"}}:
                raise DFlashError(
                    f"The server on port {port} needs its key. "
                    "Give it in $DFLASH2_API_KEY or with --api-key."
                )
    except ConnectionRefusedError:
        return None
    except (OSError, HTTPException, ValueError) as error:
        raise DFlashError(
            f"No dflash2 server answers on {host}, port {port}: {error!s:.100}. "
            "Check --host, or give another --port."
        ) from None
    raise DFlashError(f"The server on port {port} is too old. Restart it, or give another --port.")


def _await_health(host: str, port: int, say: Say) -> None:
    has_waited = False
    while True:
        match _get(host, port, "/health"):
            case {"status": "ok", "active_bytes": _}:
                return
            case {"error": {"code": "loading"}}:
                if not has_waited:
                    say(f"Waiting for the server on port {port} to load.")
                has_waited = True
                time.sleep(_POLL_SECONDS)
            case {"error": {"code": "not_running"}} if has_waited:
                has_waited = False  # for a moment between loading and serving; look once more
                time.sleep(_POLL_SECONDS)
            case {"error": {"message": str(message)}}:
                raise ValueError(message)
            case _:
                raise ValueError("another program has the port")


def _get(host: str, port: int, path: str, key: str | None = None) -> Any:
    """The JSON of the reply, or None if it is something else."""
    with closing(HTTPConnection(host, port, timeout=_ANSWER_SECONDS)) as connection:
        connection.request("GET", path, headers={"Authorization": f"Bearer {key}"} if key else {})
        reply = connection.getresponse()
        return json.load(reply) if reply.getheader("Content-Type") == "application/json" else None
