"""The real server, engine and prefix cache, with a tiny model that is made to write a script."""

from contextlib import contextmanager
from dataclasses import replace
from types import SimpleNamespace

import mlx.core as mx

from dflash2_mlx.decoding.decoder import Decoder
from dflash2_mlx.engine.job import Started
from dflash2_mlx.server.running import serve_in_background
from dflash2_mlx.server.served import Served
from dflash2_mlx.target.caches.options import CacheOptions
from tests.engine.running import running
from tests.support.formats import family_tokenizer
from tests.support.tiny import tiny_target

from .scripted import clients

MAX_CONTEXT = 400_000  # a token is a byte


def call(name, **arguments):
    """As Qwen3.8 writes one."""
    values = "".join(f"<parameter={k}>\n{v}\n</parameter>\n" for k, v in arguments.items())
    return f"<tool_call>\n<function={name}>\n{values}</function>\n</tool_call>"


@contextmanager
def steered_server(script, access=None):
    """`script` gives the reply to a prompt's text. Each is recorded in `turns`."""
    tokenizer, turns = family_tokenizer("qwen"), []

    def steered(job):
        turn = SimpleNamespace(prompt=job.prompt.text, length=len(job.prompt.tokens), cached=None)
        reply = tokenizer.encode(script(turn.prompt), add_special_tokens=False)
        reply.append(tokenizer.eos_token_id)
        turn.written, listener = len(reply), job.listener

        def force(tokens, logits):
            wanted = reply[min(len(tokens) - turn.length, len(reply) - 1)]
            return logits + 1000 * (mx.arange(logits.shape[-1]) == wanted)

        def listen(update):
            if isinstance(update, Started):
                turn.cached = update.cached_tokens
            listener(update)

        job.settings, job.listener = replace(job.settings, processors=[force]), listen
        turns.append(turn)
        return job

    def decoder():
        return Decoder(tiny_target("qwen3", vocab_size=len(tokenizer)))

    # A bounded cache reads long prompts quickly and, like a recurrent one, cannot be cut back.
    with running(decoder, cache_options=CacheOptions(max_kv_size=64)) as engine:
        submit = engine.submit
        engine.submit = lambda jobs: submit(list(map(steered, jobs)))
        served = Served(engine, tokenizer, MAX_CONTEXT, "steered")
        with serve_in_background(served, access=access) as url, clients(url) as server:
            server.turns = turns
            yield server
