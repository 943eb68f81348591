"""An engine on its own thread, and jobs that record what they are told."""

import threading
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import replace

import mlx.core as mx

from dflash2_mlx.decoding.decoder import Decoder
from dflash2_mlx.decoding.prompt import Prompt
from dflash2_mlx.decoding.settings import Settings
from dflash2_mlx.engine.disk.archive import Archive
from dflash2_mlx.engine.disk.fingerprint import fingerprint
from dflash2_mlx.engine.disk.folder import Folder
from dflash2_mlx.engine.disk.index import Index
from dflash2_mlx.engine.disk.migration import adopt_format_1
from dflash2_mlx.engine.disk.points import StoredPoints
from dflash2_mlx.engine.job import Decoded, Failed, Job, Prefilled
from dflash2_mlx.engine.loop import Engine
from dflash2_mlx.loading.capacity import Capacity
from dflash2_mlx.target.options import CacheOptions
from tests.support.tiny import tiny_drafter, tiny_target


def tiny_decoder(family="qwen3_5"):
    return Decoder(tiny_target(family), tiny_drafter())


def archive_in(path, budget, decoder, options):
    (folder := Folder(path)).prepare()
    adopt_format_1(folder, own := fingerprint(decoder, options, None), decoder, options, None)
    return Archive(StoredPoints(Index(folder), budget, own, "tiny"))


@contextmanager
def running(
    family="qwen3_5",
    max_live=8,
    max_waiting=8,
    cache_options=None,
    disk=None,
    max_cached=None,
    learner=None,
    **capacity,
):
    """`disk` is a folder and its budget."""
    made, options = Future(), cache_options or CacheOptions()

    def serve():
        try:
            decoder = tiny_decoder(family) if isinstance(family, str) else family()
            limits = replace(Capacity.of(decoder.model, decoder.drafter, 8192, options), **capacity)
            archive = disk and archive_in(*disk, decoder, options)
            counts = max_live, max_waiting, max_cached
            engine = Engine(decoder, options, limits, *counts, archive, learner)
        except Exception as error:
            made.set_exception(error)
        else:
            made.set_result(engine)
            engine.run()
            mx.clear_streams()  # or the process can abort as it exits

    thread = threading.Thread(target=serve, daemon=True)
    thread.start()
    engine = made.result(60)
    try:
        yield engine
    finally:
        engine.stop()
        thread.join(60)
        assert not thread.is_alive()


class Recorded:
    def __init__(self, prompt, points=(), top_logprobs=None, on_update=None, **settings):
        settings = Settings(**{"block_size": 4, "max_tokens": 12} | settings)
        self.job = Job(Prompt(prompt, points), settings, top_logprobs, self._listen)
        self.updates, self._on_update, self._ended = [], on_update, threading.Event()
        self.prefilled = []  # kept out of `updates`, as their number depends on the other jobs

    def _listen(self, update):
        if isinstance(update, Prefilled):
            self.prefilled.append(update.tokens)
            return
        self.updates.append(update)
        if self._on_update:
            self._on_update(self)
        if isinstance(update, Failed) or getattr(update, "finish_reason", None):
            self._ended.set()

    def wait(self):
        assert self._ended.wait(60)
        return self

    def on(self, engine):
        engine.submit([self.job])
        return self.wait()

    @property
    def cached(self):
        return self.updates[0].cached_tokens

    @property
    def blocks(self):
        return [update for update in self.updates if isinstance(update, Decoded)]

    @property
    def emitted(self):
        return [token for block in self.blocks for token in block.tokens]

    @property
    def tokens(self):
        return [token.id for token in self.emitted]
