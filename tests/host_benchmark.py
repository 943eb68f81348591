"""What the host does beside the device. Run with `python -m tests.host_benchmark`."""

import json
import statistics
import time
from contextlib import ExitStack, suppress
from dataclasses import replace
from unittest.mock import patch

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx_lm.models.cache import make_prompt_cache

from dflash2_mlx import generate, load
from dflash2_mlx.chat.reading.format import reply_format
from dflash2_mlx.decoding.decoder import Decoder
from dflash2_mlx.engine.job import Decoded
from dflash2_mlx.sampling.grammar import GrammarCompiler
from dflash2_mlx.sampling.guide import Guide
from dflash2_mlx.target.block import Block
from dflash2_mlx.tools.bench.prompts import bundled_texts, encode_cases
from tests.server.scripted import CHAT, HELLO, raw_post, scripted_server
from tests.support.graphs import traced
from tests.support.real_shapes import as_on_metal, made_up, real_decoder, sequence_at_context

LENGTHS, CYCLES, ACCEPTED = (300, 30_000), 60, 4
PAUSED_TOKENS = 15_000
RECORD = {"name": "A red kite", "sizes": [12, 7], "tags": ["bird", "wild"]}
RECORDS = {"type": "array", "items": {"type": "object"}}


def cycle_under_a_schema():
    """The median seconds of a tree of 8 rows, at each length. The lengths take turns."""
    tokenizer = load(draft_model=False)[1]
    constraint = reply_format(tokenizer).constraint(None, schema=RECORDS)
    grammar = GrammarCompiler(tokenizer, len(tokenizer)).compile(constraint)
    opening, record = (
        tokenizer.encode(text) for text in (f"[{json.dumps(RECORD)},", f" {json.dumps(RECORD)},")
    )
    coming, others = record * CYCLES, tokenizer.encode("1 2")
    guides = [Guide(grammar, frozenset()) for _ in LENGTHS]
    for guide, length in zip(guides, LENGTHS, strict=True):
        guide.commit(opening + record * (length // len(record)))
    seconds = [[] for _ in LENGTHS]
    for start in range(0, CYCLES * ACCEPTED, ACCEPTED):
        right = tuple(coming[start : start + ACCEPTED])
        paths = [right[:depth] for depth in range(ACCEPTED + 1)]
        paths += [(*right[:depth], other) for depth, other in enumerate(others)]
        for guide, samples in zip(guides, seconds, strict=True):
            began = time.perf_counter()
            guide.revise(Block.of_paths(0, list(dict.fromkeys(paths))), 7, 7)
            guide.commit(list(right))
            samples.append(time.perf_counter() - began)
    return list(map(statistics.median, seconds))


def health_beside_a_paused_stream():
    """The most CPU seconds that the process spends while one `/health` waits."""
    body = {"messages": HELLO, "stream": True, "logprobs": True, "top_logprobs": 20}
    with scripted_server(max_context=2 * PAUSED_TOKENS) as server:
        server.engine.reply, waits = None, []
        with raw_post(server.url, CHAT, body) as stream:
            job = server.engine.next_job()
            listener = job.listener
            job.listener = lambda update: listener(_with_twenty_alternatives(update))
            server.engine.play(job, "a" * PAUSED_TOKENS)
            stream.setblocking(False)
            last = b""
            while b"[DONE]" not in last:
                with suppress(BlockingIOError):
                    while data := stream.recv(2**20):
                        last = (last + data)[-64:]
                began = time.process_time()
                server.http.get("/health").raise_for_status()
                waits.append(time.process_time() - began)
    return max(waits)


class IdleClock:
    """Adds up this thread's CPU time from each wait until the device next has weights to read."""

    def __init__(self):
        self.cycles = []  # for each, its idle seconds and its waits
        self._since, self._has_product = None, False

    def patches(self):
        start, wait, step = mx.async_eval, mx.eval, Decoder.step

        def noted(product):
            def multiplying(layer, x):
                self._has_product = True
                return product(layer, x)

            return multiplying

        def starting(*arrays):
            if self._since and self._has_product:
                self.cycles[-1][0] += time.thread_time() - self._since
                self._since = None
            start(*arrays)

        def waiting(*arrays):
            wait(*arrays)
            if self.cycles:
                self.cycles[-1][1] += 1
                self._since, self._has_product = time.thread_time(), False

        def stepping(*args, **kwargs):
            self.cycles.append([0.0, 0])
            return step(*args, **kwargs)

        layers = (nn.Linear, nn.QuantizedLinear)
        return [
            *(patch.object(layer, "__call__", noted(layer.__call__)) for layer in layers),
            patch.multiple(mx, async_eval=starting, eval=waiting),
            patch.object(Decoder, "step", stepping),
        ]


def idle_device():
    """The median seconds that a drafted cycle on auto leaves the device idle, and that a plain
    step's graph takes to build. The two take turns."""
    model, tokenizer, drafter = load()
    idle, building = [], []
    for case in encode_cases({"": bundled_texts()["code"][:4]}, tokenizer):
        (prompt,), clock, cache = case.prompts, IdleClock(), make_prompt_cache(model)
        with ExitStack() as stack:
            for each in clock.patches():
                stack.enter_context(each)
            generate(model, tokenizer, prompt, max_tokens=150, draft_model=drafter)
        idle += [seconds for seconds, waits in clock.cycles[1:] if waits == 2]
        mx.eval(model(mx.array([prompt]), cache=cache))
        for _ in range(20):
            began = time.thread_time()
            logits = model(mx.array([[1]]), cache=cache)
            building.append(time.thread_time() - began)
            mx.eval(logits)
    return statistics.median(idle), statistics.median(building)


def building_at_real_shapes(rounds=9):
    """The least CPU seconds that the host takes for a plain step of Qwen3.8-27B, and for a cycle
    with trees of 8 rows for one sequence and for eight. The three take turns."""
    real_array, tree = np.array, {"block_size": 8, "proposal": "tree"}

    def read(x, *arguments, **options):
        return made_up(x) if isinstance(x, mx.array) else real_array(x, *arguments, **options)

    def seconds(batch):
        began = time.thread_time()
        decoder.step(batch, look_ahead=False)
        return time.thread_time() - began

    with real_decoder() as decoder, as_on_metal(), patch.object(np, "array", read):
        kinds = [{"block_size": 1}], [tree], [tree] * 8
        batches = [[sequence_at_context(decoder, **each) for each in kind] for kind in kinds]
        timings = []

        def take_turns(unused):
            timings.extend(list(map(seconds, batches)) for _ in range(rounds))
            return unused

        traced(take_turns, mx.array(0))  # without Metal, only a trace may hold a kernel
    return [min(own[1:]) for own in zip(*timings, strict=True)]  # the first has no rows to drop


def _with_twenty_alternatives(update):
    if not isinstance(update, Decoded):
        return update
    top = tuple((token, -1.0) for token in range(20))
    return replace(update, tokens=[replace(each, top_logprobs=top) for each in update.tokens])


if __name__ == "__main__":
    plain, one, eight = (1000 * seconds for seconds in building_at_real_shapes())
    print(f"Host at 27B shapes: a step {plain:.1f} ms, a cycle {one:.1f}, a cycle of 8 {eight:.1f}")
    idle, building = idle_device()
    print(f"Idle device in a cycle: {1000 * idle:.2f} ms, {idle / building:.2f} of a step's build")
    for length, seconds in zip(LENGTHS, cycle_under_a_schema(), strict=True):
        print(f"A drafted cycle under a schema, at {length:,} tokens: {1000 * seconds:.2f} ms")
    print(f"/health while a paused stream drains: {health_beside_a_paused_stream():.3f} s of CPU")
