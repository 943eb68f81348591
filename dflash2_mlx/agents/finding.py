"""Asking a port whether our server is there, and what it has loaded."""

import json
import time
from contextlib import closing
from http.client import HTTPConnection, HTTPException
from typing import Any
from urllib.parse import quote

from ..config import Say
from ..errors import DFlashError

_ANSWER_SECONDS, _POLL_SECONDS = 30, 0.5

Card = dict[str, Any]  # a model, as /v1/models describes it


def running_models(host: str, port: int, key: str | None, say: Say) -> list[Card]:
    """The cards of the server's models, the default first. Empty if nothing listens there."""
    match ask_server(host, port, key, "/v1/models", say=say):
        case None:
            return []
        case {"data": [{"reasoning_efforts": list(), "reads_images": bool()}, *_] as cards}:
            return list(cards)
    raise too_old(port)


def whole_card(host: str, port: int, key: str | None, card: Card, say: Say) -> Card:
    """Has the server load the model, if it never has: only then are its limits known."""
    if card["max_context"] is None:
        say(f"Waiting for the server to load {card['id']}.")
    while card["max_context"] is None:
        match ask_server(host, port, key, f"/v1/models/{quote(card['id'])}?load=true", say=say):
            case dict({"max_context": int()} as loaded):
                card = loaded
            case {"error": {"code": "loading"}}:
                time.sleep(_POLL_SECONDS)
            case {"error": {"message": str(message)}}:
                raise DFlashError(message)
            case _:
                raise DFlashError(f"The server on port {port} has stopped. See its log.")
    return card


def too_old(port: int) -> DFlashError:
    return DFlashError(f"The server on port {port} is too old. Restart it, or give another --port.")


def ask_server(
    host: str, port: int, key: str | None, path: str, body: Any = None, say: Say | None = None
) -> dict[str, Any] | None:
    """Our server's answer to a GET, or to a POST of `body`. None if nothing listens there.

    With `say` it waits for a server that is starting. Without, it gives that server's 503.
    """
    try:
        # First, so that no other program is sent the key.
        if starting := _await_health(host, port, say):
            return starting
        match _request(host, port, path, key, body):
            case {"error": {"code": "invalid_api_key"}}:
                raise DFlashError(
                    f"The server on port {port} needs its key. "
                    "Give it in $DFLASH2_API_KEY or with --api-key."
                )
            case dict(answer):
                return answer
    except ConnectionRefusedError:
        return None
    except (OSError, HTTPException, ValueError) as error:
        raise DFlashError(
            f"No dflash2 server answers on {host}, port {port}: {error!s:.100}. "
            "Check --host, or give another --port."
        ) from None
    raise too_old(port)


def _await_health(host: str, port: int, say: Say | None) -> dict[str, Any] | None:
    has_waited = False
    while True:
        match _request(host, port, "/health"):
            case {"status": "ok", "active_bytes": _}:
                return None
            case {"error": {"code": "loading"}} as starting:
                if say is None:
                    return starting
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


def _request(host: str, port: int, path: str, key: str | None = None, body: Any = None) -> Any:
    """The JSON of the reply, or None if it is something else. A load or a POST may be slow."""
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    seconds = _ANSWER_SECONDS if body is None and "?load=" not in path else None
    with closing(HTTPConnection(host, port, timeout=seconds)) as connection:
        if body is None:
            connection.request("GET", path, headers=headers)
        else:
            connection.request("POST", path, json.dumps(body), headers)
        reply = connection.getresponse()
        return json.load(reply) if reply.getheader("Content-Type") == "application/json" else None
