"""The real HTTP side, over an engine whose replies the test writes."""

import json
import socket
import threading
from contextlib import contextmanager
from types import SimpleNamespace

import anthropic
import httpx
import ollama
import openai

from dflash2_mlx.engine.job import Decoded, Emitted, Started
from dflash2_mlx.engine.loop import Status
from dflash2_mlx.server.app import serve_in_background
from dflash2_mlx.server.served import Served
from tests.support.formats import family_tokenizer

from .process import wait_until

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
OLLAMA_CHAT, OLLAMA_GENERATE = "/api/chat", "/api/generate"
HELLO = [{"role": "user", "content": "Hello"}]
MAX_CONTEXT = 4096
BLOCK = 4


class ScriptedEngine:
    """Each job gets `reply` and an end token. With None, the test answers by hand."""

    is_idle = True

    def __init__(self, tokenizer, max_jobs, has_drafter):
        self.tokenizer, self.vocab_size = tokenizer, len(tokenizer)
        self.max_jobs, self.has_drafter = max_jobs, has_drafter
        self.reset()

    def reset(self):
        self.reply, self.refusal, self.is_running, self.jobs = "Hm.</think>Hi", None, True, []

    def status(self):
        return Status(1, 2, 3, 4, 5, 6, 7)

    def submit(self, jobs):
        if self.refusal:
            raise self.refusal
        self.jobs += jobs
        for job in jobs if self.reply is not None else ():
            threading.Thread(target=self.play, args=(job, self.reply)).start()

    def next_job(self):
        return wait_until(lambda: self.jobs, seconds=10).pop(0)

    def play(self, job, text, ends=True):
        """The first token alone, then blocks of three accepted drafts and one token more."""
        ids = self.tokenizer.encode(text, add_special_tokens=False)
        ids += [self.tokenizer.eos_token_id] * ends
        reason = "stop" if len(ids) <= job.settings.max_tokens else "length"
        ids = ids[: job.settings.max_tokens]
        job.listener(Started(cached_tokens=1))
        for start in [0, *range(1, len(ids), BLOCK)]:
            block = ids[start : start + BLOCK if start else 1]
            tokens = [_emitted(job, token, row + 1 < len(block)) for row, token in enumerate(block)]
            is_last = ends and start + len(block) == len(ids)
            if not job.cancelled:
                job.listener(Decoded(tokens, 2 if start else 0, reason if is_last else None))


def _emitted(job, token, from_draft):
    if job.top_logprobs is None:
        return Emitted(token, from_draft)
    top = ((token, -0.5), (0, float("-inf")))
    return Emitted(token, from_draft, -0.5, top[: job.top_logprobs])


@contextmanager
def scripted_server(
    family="qwen", access=None, has_drafter=True, max_jobs=72, max_context=MAX_CONTEXT, **options
):
    tokenizer = family_tokenizer(family)
    engine = ScriptedEngine(tokenizer, max_jobs, has_drafter)
    served = Served(engine, tokenizer, max_context, "scripted", **options)
    with serve_in_background(served, access=access) as url, clients(url) as server:
        server.engine = engine
        yield server


@contextmanager
def clients(url):
    options = {"api_key": "none", "max_retries": 0, "_strict_response_validation": True}
    server = SimpleNamespace(url=url, client=strict_client(url))
    with (
        plain_client(url) as server.http,
        anthropic.Anthropic(base_url=url, **options) as server.anthropic,
        ollama.Client(url, timeout=60, trust_env=False) as server.ollama,
    ):
        yield server


def plain_client(url):
    return httpx.Client(base_url=url, timeout=60, trust_env=False)


def strict_client(url, api_key="none"):
    return openai.OpenAI(
        base_url=f"{url}/v1", api_key=api_key, max_retries=0, _strict_response_validation=True
    )


def raw_post(url, path, body, length=None):
    """A connection that has sent a request, and reads only if the test does."""
    address, data = httpx.URL(url), json.dumps(body).encode()
    connection = socket.create_connection((address.host, address.port), timeout=30)
    head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length or len(data)}"
    connection.sendall(f"{head}\r\n\r\n".encode() + data)
    return connection


def events_of(response):
    """A stream's JSON events."""
    lines = [line for line in response.text.splitlines() if line.startswith("data: {")]
    return [json.loads(line.removeprefix("data: ")) for line in lines]


def refusal_of(response):
    """(status, code), of an error that must be in OpenAI's envelope."""
    assert response.headers["content-type"] == "application/json"
    error = response.json()["error"]
    assert set(error) == {"message", "type", "param", "code"}
    return response.status_code, error["code"]
