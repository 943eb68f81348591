"""What a cycle costs, and what the drafter is fed."""

import gc
import warnings
from itertools import islice

import mlx.core as mx
import numpy as np
import pytest
from mlx_lm.models.cache import make_prompt_cache

from dflash2_mlx import make_logits_processors, make_sampler, stream_generate
from dflash2_mlx.decoding import forecasting, sequence
from dflash2_mlx.decoding.pair import make_pair
from dflash2_mlx.decoding.prefix import Prefix
from dflash2_mlx.decoding.record import record_of
from dflash2_mlx.drafter.context import ContextCache
from dflash2_mlx.drafter.model import Drafter
from dflash2_mlx.sampling.proposal import Proposal
from dflash2_mlx.target.caches.cache import TargetCache
from dflash2_mlx.target.caches.options import CacheOptions
from dflash2_mlx.target.parts import find_parts
from dflash2_mlx.target.target import Target
from tests.support.graphs import counted_waits
from tests.support.scripted import (
    PLANNED,
    plain_reply,
    scripted_drafts,
    scripted_lattices,
    tokens_of,
)
from tests.support.tiny import random_prompt, tiny_drafter, tiny_target, tiny_tokenizer

PROMPT = random_prompt(40)


@pytest.fixture
def drafted(monkeypatch):
    """Each drafter pass, as (block, position of its anchor, kernels, hidden rows)."""
    passes, real = [], Drafter.__call__

    def recording(self, block, features, context, kernels):
        hidden = real(self, block, features, context, kernels)
        passes.append((block, context.position, kernels, hidden))
        return hidden

    monkeypatch.setattr(Drafter, "__call__", recording)
    return passes


@pytest.mark.parametrize("family", ["qwen3", "qwen3_5"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"sampler": make_sampler(1.0, top_p=0.9, top_k=20, xtc_probability=0.5)},
        {"sampler": make_sampler(1.0), "logits_processors": make_logits_processors({1: 1.0}, 1.2)},
    ],
)
def test_the_host_waits_once_in_a_cycle_of_the_walk_and_else_twice_at_most(family, options):
    model, drafter = tiny_target(family), tiny_drafter()
    for planned in [{"block_size": 4}, {"block_size": 1}, *PLANNED]:
        stream = stream_generate(model, tiny_tokenizer(), PROMPT, 25, drafter, **options | planned)
        next(stream)
        with counted_waits() as waits:
            by_cycle = {response.cycles: len(waits) for response in stream}
        assert set(waits) == {"eval"}
        assert set(np.diff([0, *by_cycle.values()])) <= ({1, 2} if planned in PLANNED else {1})


def test_a_plain_step_starts_before_the_last_ones_token_is_read():
    model = tiny_target()
    cache = make_prompt_cache(model)
    stream = stream_generate(model, tiny_tokenizer(), PROMPT, 5, prompt_cache=cache)
    assert [cache[0].offset - len(PROMPT) for _ in stream] == [0, 2, 3, 4, 5]


@pytest.mark.parametrize("family", ["qwen3", "qwen3_5"])
@pytest.mark.parametrize(
    "options",
    [{"block_size": 4, "prefill_step_size": 7}, {"block_size": 4}, *PLANNED[:3:2]],
    ids=str,
)
def test_the_drafter_sees_the_features_of_exactly_the_kept_rows(family, options, drafted):
    model, drafter = tiny_target(family), tiny_drafter()
    reply = tokens_of(plain_reply(model, PROMPT, 25))
    with scripted_drafts(reply, [3, 0, 1, 2]), scripted_lattices(PROMPT + reply):
        list(stream_generate(model, tiny_tokenizer(), PROMPT, 25, drafter, **options))

    target = Target(model, TargetCache(model, CacheOptions()), drafter.config.target_layer_ids)
    features = target.read(mx.array(PROMPT + reply))
    assert len(drafted) > 3
    for block, position, kernels, hidden in list(drafted):
        anchor = mx.array((PROMPT + reply)[position])
        assert mx.array_equal(block[0], find_parts(model).embed(anchor))
        fresh = drafter(block, features[:position], ContextCache(drafter.config.windows), kernels)
        np.testing.assert_allclose(hidden, fresh, atol=5e-4)


@pytest.mark.parametrize(
    ("target", "expected"),
    [(mx.float32, mx.float32), (mx.bfloat16, mx.bfloat16), (mx.float16, mx.bfloat16)],
    ids=str,
)
@pytest.mark.parametrize("stored", [mx.float32, mx.bfloat16], ids=str)
def test_the_drafter_never_computes_in_float16(target, expected, stored, drafted):
    model, drafter = tiny_target("qwen3_5"), tiny_drafter(bits=4)
    model.set_dtype(target)
    drafter.set_dtype(stored)
    list(stream_generate(model, tiny_tokenizer(), PROMPT, 5, drafter, block_size=4))
    assert {hidden.dtype for *_, hidden in drafted} == {expected}
    assert find_parts(model).logits(drafted[0][-1]).dtype == target  # the head is not promoted
    assert drafter.dtype == stored


@pytest.mark.parametrize(("family", "scale"), [("gemma4", 8), ("muse_glimmer", 1)])
def test_the_block_is_raw_embeddings_times_both_scales(family, scale, drafted):
    model, drafter = tiny_target(family), tiny_drafter(input_embedding_scale=0.5)
    first, _ = stream_generate(model, tiny_tokenizer(), PROMPT, 2, drafter, block_size=4)
    table = dict(model.named_modules())[
        "language_model.model.embed_tokens" if family == "gemma4" else "model.embed_tokens"
    ]
    expected = table.weight[mx.array([first.token, 3])] * scale * 0.5
    np.testing.assert_allclose(drafted[0][0], expected, rtol=1e-6)


def test_a_useless_drafter_draws_one_warning_and_a_good_one_none():
    model = tiny_target()
    reply = tokens_of(plain_reply(model, PROMPT, 90))
    for lengths, count in [([0], 1), ([0, 1], 0)]:
        drafter = tiny_drafter()
        with warnings.catch_warnings(record=True, action="always") as caught:
            for _ in range(2):
                with scripted_drafts(reply, lengths):
                    list(
                        stream_generate(model, tiny_tokenizer(), PROMPT, 90, drafter, block_size=4)
                    )
        assert sum("trained for another model" in str(w.message) for w in caught) == count


@pytest.mark.parametrize("callers_time", [0, 1000])
def test_a_slow_caller_does_not_count_as_the_cost_of_a_plain_step(monkeypatch, callers_time):
    clock = [0]

    def tick():
        clock[0] += 1
        return clock[0]

    real = mx.eval
    monkeypatch.setattr(sequence, "perf_counter", tick)
    monkeypatch.setattr(forecasting, "perf_counter", tick)
    monkeypatch.setattr(mx, "eval", lambda *arrays: ([tick() for _ in range(9)], real(*arrays)))
    model, drafter = tiny_target(), tiny_drafter()
    for _ in stream_generate(model, tiny_tokenizer(), PROMPT, 14, drafter):
        clock[0] += callers_time
    costs = record_of(model, drafter).experience["greedy"].costs_at(0)
    assert costs.knows_plain
    assert 9 < costs.plain < 15


def test_the_drafter_keeps_up_through_plain_steps():
    model = tiny_target()
    pair, tokens = make_pair(model, tiny_drafter(layer_types=None)), random_prompt(150)
    stepped, read = (Prefix(model, TargetCache(model, CacheOptions()), pair) for _ in range(2))
    read.read(tokens[:-1])
    for prefix, anchors in [(stepped, tokens), (read, tokens[-1:])]:
        for anchor in anchors:
            mx.eval(prefix.verify(anchor, Proposal.certain([])))
    saved = stepped.save()
    stepped.read([5, 6, 7])
    stepped.restore(saved)
    for prefix in (stepped, read):
        prefix.verify(9, Proposal.certain([]))
    np.testing.assert_allclose(stepped.lattice(1, 3).scores, read.lattice(1, 3).scores, atol=1e-2)


def test_memory_is_the_same_after_5000_tokens_as_after_500():
    # Hot, and with most of the vocabulary in the lattice: blocks of every length are kept.
    model, drafter = tiny_target("qwen3_5", vocab_size=18), tiny_drafter(vocab_size=18)
    cache = make_prompt_cache(model)
    options = {"sampler": make_sampler(50.0, seed=0), "prompt_cache": cache, "block_size": 8}
    stream = stream_generate(model, tiny_tokenizer(), [1, 2], -1, drafter, **options)

    def bytes_after(count):
        for _ in islice(stream, count):
            pass
        gc.collect()
        mx.synchronize()
        return mx.get_active_memory() - sum(entry.nbytes for entry in cache)

    early = bytes_after(500)
    assert bytes_after(4500) - early < 100_000  # a leak of 23 bytes a token would show
