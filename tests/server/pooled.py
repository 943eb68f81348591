"""The whole server in this process, with its models on a thread of their own."""

import gc
import threading
from concurrent.futures import Future
from contextlib import contextmanager

import mlx.core as mx

from dflash2_mlx.server.assembly import loaded_server
from dflash2_mlx.server.http.listening import base_url, listen

from .scripted import clients


@contextmanager
def pooled(config):
    """Gives clients, with the `pool` and what it `said` at the start."""
    started, said = Future(), []
    gc.collect()
    gc.freeze()  # or each unload's collections would walk all that earlier tests have left

    def serve():
        try:
            with loaded_server(config, listener, said.append) as pool:
                started.set_result(pool)
                pool.run()
        except Exception as error:
            started.set_exception(error)
        mx.clear_streams()  # or the process can abort as it exits

    with listen("127.0.0.1", 0) as listener, clients(base_url(listener)) as server:
        (thread := threading.Thread(target=serve, daemon=True)).start()
        server.pool, server.said = started.result(60), said
        try:
            yield server
        finally:
            server.pool.stop()
            thread.join(60)
            assert not thread.is_alive()
