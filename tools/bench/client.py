"""A server in this process, and a client that times its streams."""

import json
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import mlx.core as mx

from dflash2_mlx.errors import DFlashError
from dflash2_mlx.loaded import LoadedModel
from dflash2_mlx.server.app import serve_in_background
from dflash2_mlx.server.assembly import assemble


class Timed(NamedTuple):
    text: str | None
    tokens: int  # after the first
    seconds: float  # from the first token to the last
    first_token_seconds: float


@contextmanager
def local_server(model: LoadedModel) -> Iterator[str]:
    """Serves on a free port, and gives the URL. This thread may run the model between requests."""
    served = assemble(model, say=lambda _: None)

    def run() -> None:
        served.engine.run()
        mx.clear_streams()  # or the process can abort as it exits

    thread = threading.Thread(target=run)
    thread.start()
    try:
        with serve_in_background(served) as url:
            yield url
    finally:
        served.engine.stop()
        thread.join()


class Client:
    def __init__(self, url: str, max_tokens: int) -> None:
        self._address = urlsplit(url).netloc
        self._always = {
            "temperature": 0,
            "max_tokens": max_tokens,
            "stream": True,
            "stream_options": {"include_usage": True},
        }

    def chat(self, messages: list[dict[str, Any]], **fields: Any) -> Timed:
        return self._stream("/v1/chat/completions", {"messages": messages} | fields)

    def complete(self, prompt: list[int], **fields: Any) -> Timed:
        return self._stream("/v1/completions", {"prompt": prompt} | fields)

    def _stream(self, path: str, fields: dict[str, Any]) -> Timed:
        started, pieces, times = time.perf_counter(), [], []
        for chunk in self._chunks(path, self._always | fields):
            for choice in chunk["choices"]:
                delta = choice.get("delta", {})
                text = choice.get("text") or delta.get("content") or delta.get("reasoning_content")
                if text or choice.get("finish_reason"):
                    pieces.append(text or "")
                    times.append(time.perf_counter())
        tokens = chunk["usage"]["completion_tokens"] - 1
        return Timed("".join(pieces), tokens, times[-1] - times[0], times[0] - started)

    def _chunks(self, path: str, body: dict[str, Any]) -> Iterator[dict[str, Any]]:
        with closing(HTTPConnection(self._address)) as connection:
            connection.request("POST", path, json.dumps(body), {"Content-Type": "application/json"})
            for line in connection.getresponse():
                if (data := line.removeprefix(b"data: ")).startswith(b"{"):
                    if "error" in (chunk := json.loads(data)):
                        raise DFlashError(f"The server refused: {chunk['error']['message']}")
                    yield chunk
