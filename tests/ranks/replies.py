"""A script that uses the library in every way. It prints its replies, for one process's to equal.

Its arguments are the folders of a model, a drafter and an MTP head, and perhaps `--pipeline`.
"""

import gc
import json
import signal
import sys
import threading
import time
from itertools import islice

import numpy as np
import pytest

from dflash2_mlx import DFlashError, batch_generate, load, load_drafter, make_sampler
from dflash2_mlx import stream_generate as stream
from dflash2_mlx.decoding.known_decoders import decoder_for
from dflash2_mlx.decoding.settings import Settings
from dflash2_mlx.decoding.stream import cycles
from dflash2_mlx.generation import start_alone
from dflash2_mlx.ranks.rank import order, this_rank
from dflash2_mlx.sampling.grammar import Constraint, GrammarCompiler
from dflash2_mlx.target.options import CacheOptions
from tests.support.soak import sized

TOKENS = sized(6, soak=16)
PROMPTS = [[5, 9, 7, 5, 9, 7, 5, 9], [30, 31, 32], [*range(60, 71)]]
RECORD = r'start: "{\"name\": \"" /[a-z]{2,4}/ "\", \"size\": " /[1-9]/ "}"'


def replies(model, tokenizer, drafter, head):
    def reply(**options):
        options = {"draft_model": drafter} | options
        return [each.token for each in stream(model, tokenizer, PROMPTS[0], TOKENS, **options)]

    def batch(**options):
        options |= {"max_tokens": [TOKENS, 3, TOKENS], "draft_model": drafter}
        return batch_generate(model, tokenizer, PROMPTS, completion_batch_size=2, **options).texts

    def seeded():
        return make_sampler(1.0, top_k=20, seed=3)

    tokenizer.eos_token_ids = ()
    list(islice(stream(model, tokenizer, PROMPTS[1], 9, drafter, block_size=1), 3))  # abandoned
    found = {
        "plain": reply(block_size=1, prefill_step_size=3),
        "walk": reply(block_size=4),
        "tree": reply(block_size=6, proposal="tree"),
        "auto": reply(),
        "copy": reply(proposal="copy", block_size=4),
        "seeded": reply(sampler=seeded(), block_size=5, proposal="tree"),
        "batch": batch(block_size=4, proposal="tree"),
        "seeded batch": batch(sampler=seeded(), block_size=3),
        "grammar": _with_grammar(decoder_for(model, drafter), tokenizer),
        "paused": _in_pauses(decoder_for(model, drafter)),
    }
    if head:
        found["mtp"] = reply(draft_model=head, block_size=3)
        start = np.int64(9)  # as a sweep gives it
        found["quantized KV"] = reply(kv_bits=8, kv_group_size=32, quantized_kv_start=start)
    return found


def _started(decoder, prompt, **options):
    settings = Settings(**{"block_size": 4, "max_tokens": TOKENS} | options)
    return start_alone(decoder, prompt, settings, CacheOptions())


def _finished(decoder, *sequences):
    list(cycles(decoder, [each for each in sequences if not each.finish_reason], 2))
    return [each.tokens for each in sequences]


def _with_grammar(decoder, tokenizer):
    grammar = GrammarCompiler(tokenizer, decoder.target.parts.vocab_size).compile(
        Constraint(RECORD)
    )
    options = {"grammar": grammar, "end_tokens": frozenset([tokenizer.eos_token_id])}
    return _finished(decoder, _started(decoder, PROMPTS[1], max_tokens=16, **options))


def _in_pauses(decoder):
    """One sequence's chunk, and then its cycles, run between the layers of another's chunk."""
    long, short = _started(decoder, PROMPTS[2]), _started(decoder, PROMPTS[1])

    def pause():
        if short.is_reading:
            decoder.read(short)
        elif not short.finish_reason:
            decoder.step([short])

    decoder.read(long, meanwhile=pause)
    assert short.generated
    return _finished(decoder, long, short)


@order
def _held(rank):
    return sum(len(each._caches) + len(each._snapshots) for each in rank.targets.values())


@order
def _cpu_seconds(_):
    return time.process_time()


def check_rank_0(model, tokenizer, drafter, folder):
    """What has no counterpart in one process."""
    rank, decoder = this_rank(), decoder_for(model, drafter)
    with pytest.raises(DFlashError, match="prompt cache cannot be passed"):
        next(stream(model, tokenizer, [1, 2], draft_model=drafter, prompt_cache=[]))
    with pytest.raises(DFlashError, match="prompt cache cannot be passed"):
        batch_generate(model, tokenizer, [[1]], None, 1, False, True, draft_model=drafter)
    with pytest.raises(DFlashError, match="only once"):
        load(folder)
    with pytest.raises(ZeroDivisionError):  # which is this reply's alone, so the ranks go on
        next(stream(model, tokenizer, [1, 2], draft_model=drafter, sampler=lambda _: 1 / 0))

    interrupted = _started(decoder, PROMPTS[2])
    with pytest.raises(KeyboardInterrupt):
        decoder.read(interrupted, meanwhile=lambda: signal.raise_signal(signal.SIGINT))
    held = [interrupted, interrupted.prefix.save()]
    del interrupted
    gc.collect()
    assert set(rank.ask(_held)) == {2}
    threading.Thread(target=held.clear).start()  # so another thread frees them
    before = rank.ask(_cpu_seconds)
    time.sleep(idle := sized(0.5, soak=5))
    used = [now - then for now, then in zip(rank.ask(_cpu_seconds), before, strict=True)]
    assert max(used[1:]) < idle / 20, used
    assert set(rank.ask(_held)) == {0}


def main(model_folder, drafter_folder, head_folder, *flags):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    model, tokenizer, drafter = load(model_folder, drafter_folder, pipeline="--pipeline" in flags)
    check_rank_0(model, tokenizer, drafter, model_folder)
    head = load_drafter(head_folder) if head_folder else None
    print(json.dumps(replies(model, tokenizer, drafter, head)))


if __name__ == "__main__":
    main(*sys.argv[1:])
