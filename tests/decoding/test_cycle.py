"""What a cycle costs, and what the drafter is fed."""

import gc
import warnings
from functools import partial
from itertools import islice

import mlx.core as mx
import numpy as np
import pytest
from mlx_lm.models.cache import make_prompt_cache

from dflash2_mlx import make_logits_processors, make_sampler, stream_generate
from dflash2_mlx.decoding.decoder import Decoder
from dflash2_mlx.decoding.drafting import Stopwatch
from dflash2_mlx.drafter.model import Drafter
from dflash2_mlx.proposers.protocol import DraftRequest
from dflash2_mlx.target.block import Block
from dflash2_mlx.target.options import CacheOptions
from dflash2_mlx.target.parts import find_parts
from dflash2_mlx.target.target import Target
from tests.support.drafting import hidden_rows
from tests.support.graphs import counted_waits
from tests.support.scripted import (
    PLANNED,
    Scripted,
    plain_reply,
    tokens_of,
)
from tests.support.soak import combinations, sized
from tests.support.tiny import random_prompt, tiny_drafter, tiny_target, tiny_tokenizer

pytestmark = pytest.mark.usefixtures("probed_once")

PROMPT = random_prompt(40)


@pytest.fixture
def drafted(monkeypatch):
    """Each drafter pass, as (block, position of its anchor, kernels, hidden rows)."""
    passes, real = [], Drafter.__call__

    def recording(self, block, lengths, features, contexts, kernels, *rest):
        hidden = real(self, block, lengths, features, contexts, kernels, *rest)
        passes.append((block, contexts[0].position, kernels, hidden))
        return hidden

    monkeypatch.setattr(Drafter, "__call__", recording)
    return passes


@combinations(
    family=["qwen3", "qwen3_5"],
    options=[
        {},
        {"sampler": make_sampler(1.0, top_p=0.9, top_k=20, xtc_probability=0.5)},
        {"sampler": make_sampler(1.0), "logits_processors": make_logits_processors({1: 1.0}, 1.2)},
    ],
)
def test_the_host_waits_once_in_a_cycle_of_the_walk_and_else_twice_at_most(family, options):
    model, drafter, count = tiny_target(family), tiny_drafter(), sized(8, soak=25)
    for planned in [{"block_size": 4}, {"block_size": 1}, *PLANNED]:
        stream = stream_generate(
            model, tiny_tokenizer(), PROMPT, count, drafter, **options | planned
        )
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


@combinations(
    family=["qwen3", "qwen3_5"],
    options=[{"block_size": 4, "prefill_step_size": 7}, {"block_size": 4}, *PLANNED[:3:2]],
)
def test_the_drafter_sees_the_features_of_exactly_the_kept_rows(family, options, drafted):
    model, drafter = tiny_target(family), tiny_drafter()
    reply = tokens_of(plain_reply(model, PROMPT, 25))
    options = Scripted(model, drafter).follow(PROMPT + reply, lengths=[3, 0, 1, 2], **options)
    list(stream_generate(model, tiny_tokenizer(), PROMPT, 25, **options))

    target = Target(model, drafter.config.target_layer_ids)
    features = target.read(target.new(CacheOptions()), mx.array(PROMPT + reply))
    assert len(drafted) > 3
    for block, position, kernels, hidden in list(drafted):
        anchor = mx.array((PROMPT + reply)[position])
        assert mx.array_equal(block[0], find_parts(model).embed(anchor))
        fresh = hidden_rows(drafter, block, features[:position], kernels=kernels)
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
        scripted = Scripted(model)
        with warnings.catch_warnings(record=True, action="always") as caught:
            for _ in range(2):
                options = scripted.follow(PROMPT + reply, lengths=lengths, block_size=4)
                list(stream_generate(model, tiny_tokenizer(), PROMPT, 90, **options))
        assert sum("trained for another model" in str(w.message) for w in caught) == count


@pytest.mark.parametrize(
    ("away", "began_early", "began_next", "expected"),
    [
        (1000, False, False, 9),  # the build would overlap the pass
        (1, True, True, 12),
        (1000, True, True, None),
        (1, False, True, None),
        (1, True, False, None),
    ],
)
def test_a_slow_caller_does_not_count_as_the_cost_of_a_plain_step(
    away, began_early, began_next, expected
):
    stopwatch = Stopwatch(iter([0, away, away + 2, away + 11]).__next__)
    stopwatch.stop(True, False, False)
    stopwatch.start()
    stopwatch.graph_is_built()
    assert stopwatch.stop(True, began_early, began_next) == expected


def test_the_drafter_keeps_up_through_plain_steps():
    decoder, tokens = Decoder(tiny_target(), tiny_drafter(layer_types=None)), random_prompt(150)
    stepped, read = (decoder.new_prefix(CacheOptions()) for _ in range(2))

    def extend(prefix, chunk):
        prefix.extend(chunk, decoder.target.read(prefix.cache, mx.array(chunk)))

    def step(prefix, anchor):
        prefix.close_block()
        block = Block.of(anchor)
        (block.verified,) = decoder.target.verify([prefix.rows_for(block)])
        prefix.open(block)
        prefix.keep([0], [anchor])
        mx.eval(block.logits)

    def scores(prefix):
        step(prefix, 9)
        return decoder.proposer.draft([DraftRequest(prefix.state_of(decoder.proposer), 1, 3)])[
            0
        ].scores

    extend(read, tokens)
    for anchor in tokens:
        step(stepped, anchor)
    saved = stepped.save()
    extend(stepped, [5, 6, 7])
    stepped.restore(saved)
    np.testing.assert_allclose(scores(stepped), scores(read), atol=1e-2)


def test_memory_does_not_grow_with_the_reply(request):
    # A buffer that MLX uses again may be larger than was asked for, and counts at its whole size.
    request.addfinalizer(partial(mx.set_cache_limit, mx.set_cache_limit(0)))
    mx.clear_cache()
    # Hot, and with most of the vocabulary in the lattice: blocks of every length are kept.
    model, drafter = tiny_target("qwen3_5", vocab_size=18), tiny_drafter(vocab_size=18)
    cache = make_prompt_cache(model)
    options = {"sampler": make_sampler(50.0, seed=0), "prompt_cache": cache, "block_size": 8}
    stream = stream_generate(model, tiny_tokenizer(), [1, 2], -1, drafter, exact=False, **options)

    def bytes_after(count):
        for _ in islice(stream, count):
            pass
        gc.collect()
        mx.synchronize()
        return mx.get_active_memory() - sum(entry.nbytes for entry in cache)

    # The drafter's buffers reach their full size when they are first renewed, after 256 rows.
    first, more = sized((300, 600), soak=(500, 4500))
    early = bytes_after(first)
    assert bytes_after(more) - early < 4 * more


@pytest.mark.parametrize(
    "read", [lambda x: np.array(x), lambda x: np.asarray(x), int, lambda x: x.tolist()]
)
def test_the_count_of_waits_sees_every_way_to_read_an_array(read):
    lazy, started, awaited = (mx.array(1) + 1 for _ in range(3))
    with counted_waits() as waits:
        mx.eval(awaited)
        read(awaited)
        assert len(waits) == 1
        read(lazy)
        mx.async_eval(started)
        read(started)
    assert len(waits) == 3


def test_the_target_frees_what_a_prefix_and_its_points_held():
    decoder = Decoder(tiny_target("qwen3_5"), tiny_drafter())
    prefix, target = decoder.new_prefix(CacheOptions()), decoder.target
    prefix.extend([1], target.read(prefix.cache, mx.array([1])))
    fork = prefix.fork(point := prefix.save())
    assert (len(target._caches), len(target._snapshots)) == (2, 1)
    del prefix, point, fork
    assert not (target._caches or target._snapshots)
