"""What the server adds to the library: pairs of requests over loopback, run in turn. All greedy."""

import json
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from http.client import HTTPConnection
from itertools import cycle, islice
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import mlx.core as mx
from mlx_lm.tokenizer_utils import TokenizerWrapper

from dflash2_mlx.chat.template import ChatTemplate
from dflash2_mlx.decoding.decoder import Decoder
from dflash2_mlx.errors import DFlashError
from dflash2_mlx.loaded import LoadedModel
from dflash2_mlx.server.app import serve_in_background
from dflash2_mlx.server.assembly import assemble

from .arms import GREEDY, our_arm
from .prompts import bundled_texts, filler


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


CLIENTS = 8
# Too small to change a token, so that both sides write the same text. The work is the same.
_TINY = 1e-6
_OPTIONS: dict[str, dict[str, Any]] = {
    "penalties": {
        "presence_penalty": _TINY,
        "frequency_penalty": _TINY,
        "repetition_penalty": 1 + _TINY,
    },
    "log-probabilities": {"logprobs": True, "top_logprobs": 5},
}
# It forces no token, so the grammar costs time and saves none.
_ANY_OBJECT = {"type": "json_schema", "json_schema": {"name": "any", "schema": {"type": "object"}}}
_JSON_TASKS = [
    bundled_texts()["edit"][2],
    "Describe a library book in JSON: its title, author, year, publisher, pages and subjects.",
]

Side = Callable[[], Timed]


@dataclass(frozen=True)
class Comparison:
    name: str
    unit: str
    value: float
    baseline: float
    same_text: int | None  # of `runs`
    runs: int


class ServerBench:
    def __init__(
        self,
        decoder: Decoder,
        tokenizer: TokenizerWrapper,
        url: str,
        texts: list[str],
        max_tokens: int,
    ) -> None:
        self._decoder, self._tokenizer = decoder, tokenizer
        self._client, self._max_tokens = Client(url, max_tokens), max_tokens
        self._chats = [[{"role": "user", "content": text}] for text in texts]

    def comparisons(self, context: int, repeats: int) -> Iterator[Comparison]:
        chat, chats = self._client.chat, self._chats
        chat(chats[0], **_OPTIONS["log-probabilities"])  # a warm-up
        library = [(partial(chat, each), partial(self._library, each)) for each in chats]
        yield _rates("streamed, over the library", library * repeats)
        for name, options in _OPTIONS.items():
            pairs = [(partial(chat, each, **options), partial(chat, each)) for each in chats]
            yield _rates(f"with {name}, over without", pairs * repeats)
        in_json = list(islice(cycle(map(self._json_pair, _JSON_TASKS)), len(chats) * repeats))
        yield _rates("with a schema, over without", in_json)
        yield _rates(f"{CLIENTS} clients at once, over in turn", [self._crowd_pair()] * repeats)
        yield self._second_turn(context)

    def _library(self, messages: list[dict[str, Any]]) -> Timed:
        prompt = ChatTemplate(self._tokenizer).prompt(messages).tokens
        steps = our_arm(self._decoder, self._tokenizer, "auto").run(
            [prompt], self._max_tokens, GREEDY
        )
        times = [time.perf_counter() for _ in steps]
        return Timed(None, len(times) - 1, times[-1] - times[0], 0.0)

    def _json_pair(self, task: str) -> tuple[Side, Side]:
        """One JSON request with a schema, and the same without.

        After a code fence the model writes JSON unasked. Both stop where the schema's does.
        """
        template = ChatTemplate(self._tokenizer)
        opened = template.prompt([{"role": "user", "content": task}], reasoning_effort="none").text
        complete = partial(self._client.complete, template.encode(opened + "```json\n"))
        tokens = max(complete(response_format=_ANY_OBJECT).tokens, 2)
        bare = partial(complete, max_tokens=tokens)
        return partial(bare, response_format=_ANY_OBJECT), bare

    def _crowd_pair(self) -> tuple[Side, Side]:
        chats = (self._chats * CLIENTS)[:CLIENTS]
        for messages in chats:  # so that both sides find the prompts cached
            self._client.chat(messages, max_tokens=1)

        def all_replies(at_once: int) -> Timed:
            started = time.perf_counter()
            with ThreadPoolExecutor(at_once) as pool:
                replies = list(pool.map(self._client.chat, chats))
            text, tokens = str([r.text for r in replies]), sum(r.tokens for r in replies)
            return Timed(text, tokens, time.perf_counter() - started, 0.0)

        return partial(all_replies, CLIENTS), partial(all_replies, 1)

    def _second_turn(self, context: int) -> Comparison:
        tokenizer = self._tokenizer
        ledger = tokenizer.decode(filler(tokenizer, context))
        messages = [{"role": "user", "content": f"{ledger}\nWhat is this list about?"}]
        first = self._client.chat(messages, max_tokens=16)
        reply = {"role": "assistant", "content": first.text}
        question = {"role": "user", "content": "Which dock took in the most?"}
        second = self._client.chat([*messages, reply, question], max_tokens=2)
        name = f"turn 2's first token, over turn 1's at {context:,} tokens"
        return Comparison(name, "s", second.first_token_seconds, first.first_token_seconds, None, 1)


def _rates(name: str, pairs: Sequence[tuple[Side, Side]]) -> Comparison:
    runs = []
    for index, pair in enumerate(pairs):
        order = -1 if index % 2 else 1  # neither side always goes first
        runs.append([side() for side in pair[::order]][::order])
    value, baseline = (
        sum(run.tokens for run in side) / max(sum(run.seconds for run in side), 1e-9)
        for side in zip(*runs, strict=True)
    )
    same = None if runs[0][1].text is None else sum(a.text == b.text for a, b in runs)
    return Comparison(name, "tokens/s", value, baseline, same, len(runs))
