"""uvicorn on a thread of its own, which leaves the calling thread to MLX."""

import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import uvicorn

from .app import App
from .http.guards import Access
from .http.listening import base_url, listen
from .served import Served

_SHUTDOWN_SECONDS = 2  # for the last events of open streams
# Longer than clients keep an idle connection, or they would reuse one just as it closes.
_IDLE_CONNECTION_SECONDS = 120


@contextmanager
def answering(app: App, listener: socket.socket) -> Iterator[None]:
    config = uvicorn.Config(
        app,
        interface="asgi3",
        lifespan="off",
        ws="none",
        log_config=None,
        log_level="critical",  # the app logs each request and each failure itself
        access_log=False,
        proxy_headers=False,
        timeout_keep_alive=_IDLE_CONNECTION_SECONDS,
        timeout_graceful_shutdown=_SHUTDOWN_SECONDS,
    )
    server = uvicorn.Server(config)
    thread = threading.Thread(target=server.run, args=([listener],), name="http", daemon=True)
    thread.start()
    try:
        yield
    finally:
        server.should_exit = True
        thread.join(2 * _SHUTDOWN_SECONDS)


@contextmanager
def serve_in_background(
    served: Served, listener: socket.socket | None = None, access: Access | None = None
) -> Iterator[str]:
    """Answers requests on another thread.

    Gives the base URL, by default on a free port. The caller runs and stops the engine.
    """
    app = App(access or Access())
    app.serve(served)
    with listener or listen("127.0.0.1", 0) as bound, answering(app, bound):
        yield base_url(bound)
