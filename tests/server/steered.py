"""The real server, engine and prefix cache, with a tiny model that is made to write a script."""

from contextlib import contextmanager
from dataclasses import replace
from types import SimpleNamespace

from dflash2_mlx.decoding.decoder import Decoder
from dflash2_mlx.engine.job import Started
from dflash2_mlx.server.app import serve_in_background
from dflash2_mlx.server.served import Served
from dflash2_mlx.target.options import CacheOptions
from tests.engine.running import running
from tests.support.formats import family_tokenizer
from tests.support.tiny import tiny_target
from tests.support.writer import Writer

from .scripted import clients

MAX_CONTEXT = 400_000  # a token is a byte


def call(name, **arguments):
    """As Qwen3.8 writes one."""
    values = "".join(f"<parameter={k}>\n{v}\n</parameter>\n" for k, v in arguments.items())
    return f"<tool_call>\n<function={name}>\n{values}</function>\n</tool_call>"


@contextmanager
def steered_server(script, access=None, tokenizer=None, **options):
    """`script` gives the reply to a prompt's text. Each is recorded in `turns`."""
    tokenizer, turns = tokenizer or family_tokenizer("qwen"), []

    def steered(job):
        turn = SimpleNamespace(prompt=job.prompt.text, length=len(job.prompt.tokens), cached=None)
        writer, listener = Writer(tokenizer, script(turn.prompt), turn.length), job.listener
        turn.written = len(writer.reply)

        def listen(update):
            if isinstance(update, Started):
                turn.cached = update.cached_tokens
            listener(update)

        processors = [writer, *job.settings.processors]
        job.settings, job.listener = replace(job.settings, processors=processors), listen
        turns.append(turn)
        return job

    def decoder():
        # One layer is enough, as the script replaces the logits.
        return Decoder(tiny_target("qwen3", vocab_size=len(tokenizer), num_hidden_layers=1))

    # A bounded cache reads long prompts quickly and, like a recurrent one, cannot be cut back.
    with running(decoder, cache_options=CacheOptions(max_kv_size=64)) as engine:
        submit = engine.submit
        engine.submit = lambda jobs: submit(list(map(steered, jobs)))
        served = Served(engine, tokenizer, MAX_CONTEXT, "steered", **options)
        with serve_in_background(served, access=access) as url, clients(url) as server:
            server.turns = turns
            yield server
