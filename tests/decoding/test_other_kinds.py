"""What holds for DFlash holds for an MTP head and for DSpark. Their own drafts are verified here:
in a vocabulary this small, even random ones are often right."""

from dataclasses import replace
from itertools import islice
from unittest.mock import patch

import mlx.core as mx
import numpy as np
import pytest
from mlx_lm.models.cache import make_prompt_cache

from dflash2_mlx import batch_generate, make_sampler, stream_generate
from dflash2_mlx.decoding.decoder import Decoder
from dflash2_mlx.decoding.drafting import proposer_for
from dflash2_mlx.drafter import lattice as lattices
from dflash2_mlx.drafter.lattice import Draw
from dflash2_mlx.engine.disk import points
from dflash2_mlx.engine.disk.fingerprint import fingerprint
from dflash2_mlx.kernels.choice import TWINS
from dflash2_mlx.proposers import dflash, mtp
from dflash2_mlx.proposers.lattice import walk
from dflash2_mlx.proposers.protocol import DraftRequest
from dflash2_mlx.sampling.noise import Noise
from dflash2_mlx.target.options import CacheOptions
from tests.engine.running import Recorded, running
from tests.engine.test_prefix_cache import FIRST, OPENING, SECOND, SYSTEM, turn, with_lattices
from tests.support.scripted import PLANNED, assert_same_reply, plain_reply, tokens_of
from tests.support.soak import sized
from tests.support.tiny import (
    OTHER_KINDS,
    random_prompt,
    tiny_head,
    tiny_of_kind,
    tiny_target,
    tiny_tokenizer,
)

pytestmark = pytest.mark.usefixtures("probed_once")

VOCAB, COUNT = 5, 30
PROMPTS = [[token % VOCAB for token in random_prompt(length, length)] for length in (14, 1, 40)]


@pytest.fixture(scope="module", params=OTHER_KINDS)
def kind(request):
    return request.param


@pytest.fixture(scope="module")
def pair(kind):
    layers = sized(2, soak=4)
    sizes = {"vocab_size": VOCAB, "num_hidden_layers": layers, "full_attention_interval": layers}
    return tiny_target("qwen3_5", **sizes), tiny_of_kind(kind, **sizes)


def reply(pair, prompt, count=COUNT, **options):
    return stream_generate(pair[0], tiny_tokenizer(), prompt, count, pair[1], **options)


@pytest.mark.parametrize("planned", [{"block_size": 2}, {"block_size": 11}, *PLANNED], ids=str)
def test_the_reply_is_mlx_lms(pair, planned):
    got = list(reply(pair, PROMPTS[0], **planned))
    assert_same_reply(got, plain_reply(pair[0], PROMPTS[0], COUNT))
    assert planned["block_size"] == "auto" or any(each.from_draft for each in got)


@pytest.mark.parametrize("bits", [None, 4])
def test_a_head_with_experts(bits):
    model = tiny_target("qwen3_5_moe", vocab_size=VOCAB)
    head = tiny_head("qwen3_5_moe", bits, vocab_size=VOCAB)
    options = {"draft_model": head, "block_size": 3, "return_token_ids": True, "max_tokens": 12}
    got = batch_generate(model, tiny_tokenizer(), PROMPTS, **options).token_ids
    assert got == [tokens_of(plain_reply(model, prompt, 12)) for prompt in PROMPTS]


@pytest.mark.parametrize("dtype", [mx.bfloat16, mx.float16])
def test_beside_a_target_in_half_precision(kind, dtype):
    model = tiny_target("qwen3_5", vocab_size=VOCAB)
    model.set_dtype(dtype)
    pair = model, tiny_of_kind(kind, vocab_size=VOCAB)
    assert sum(each.from_draft for each in reply(pair, PROMPTS[0], 12, **PLANNED[0])) >= 3


def test_with_a_seed_the_text_is_the_same_however_it_is_drafted(pair):
    def text(**options):
        return tokens_of(reply(pair, PROMPTS[0], sampler=make_sampler(0.9, seed=3), **options))

    plain = text(block_size=1)
    assert [text(**planned) for planned in PLANNED] == [plain] * len(PLANNED)


@pytest.mark.parametrize("planned", [{"block_size": 5}, PLANNED[0], PLANNED[2]], ids=str)
def test_a_callers_cache_holds_what_was_yielded_and_goes_on(pair, planned):
    model, prompt = pair[0], PROMPTS[0]
    for count in (1, 4, 7):
        cache = make_prompt_cache(model)
        stream = reply(pair, prompt, prompt_cache=cache, **planned)
        text = prompt + tokens_of(islice(stream, count))
        stream.close()
        got = list(reply(pair, [2], 6, prompt_cache=cache, **planned))
        assert_same_reply(got, plain_reply(model, [*text, 2], 6))


@pytest.mark.parametrize("planned", [{"block_size": 4}, PLANNED[0], PLANNED[2]], ids=str)
def test_a_batch_gives_each_its_own_text(pair, planned):
    (model, drafter), limits = pair, [12, 20, 5]
    options = {"draft_model": drafter, "return_token_ids": True, "max_tokens": limits}
    got = batch_generate(model, tiny_tokenizer(), PROMPTS, **options, **planned).token_ids
    assert got == [
        tokens_of(plain_reply(model, *each)) for each in zip(PROMPTS, limits, strict=True)
    ]


def test_each_of_a_batch_gets_the_lattice_that_it_gets_alone(kind):
    proposer = proposer_for(tiny_target("qwen3_5"), tiny_of_kind(kind))
    draw = Draw(0.8, lambda ids, depth: Noise(1).shared_gumbel(ids, [depth]))
    requests = []
    for rows, depth, own in [(30, 3, None), (1, 1, draw), (6, 7, draw), (9, 4, None)]:
        features = mx.random.normal((rows, 64 * len(proposer.layer_ids)), key=mx.random.key(rows))
        (state := proposer.new_state()).observe(random_prompt(rows), features)
        requests.append(DraftRequest(state, rows, depth, own))
    alone = [proposer.draft([each._replace(state=each.state.copy())])[0] for each in requests]
    for got, expected in zip(proposer.draft(requests), alone, strict=True):
        assert np.sort(got.candidates).tolist() == np.sort(expected.candidates).tolist()
        scores = (np.sort(each.scores.flatten(1)) for each in (got, expected))
        np.testing.assert_allclose(*scores, atol=2e-3)


def assert_as_cold(warm, cached, engine, cold_engine):
    warm, scores = with_lattices(warm, engine)
    cold, cold_scores = with_lattices(Recorded(warm.job.prompt.tokens, max_tokens=6), cold_engine)
    assert (warm.cached, cold.cached, warm.tokens) == (cached, 0, cold.tokens)
    np.testing.assert_allclose(scores, cold_scores, atol=2e-3)


def test_saved_points_in_memory_and_on_disk_draft_as_a_cold_prompt(kind, tmp_path, monkeypatch):
    def decoder():
        return Decoder(tiny_target("qwen3_5"), tiny_of_kind(kind))

    # The system turn ends with a segment, so the next segment's first token varies.
    monkeypatch.setattr(points, "_SEGMENT", len(SYSTEM) // 2)
    history, disk = len(SYSTEM + FIRST), (tmp_path / "prefixes", 10**9)
    with running(decoder, cache_bytes=0) as cold:
        with running(decoder, disk=disk) as engine:
            said = turn(FIRST, max_tokens=6).on(engine).tokens
            for parts, cached in [
                ((FIRST, OPENING, said, SECOND), history + len(OPENING + said) - 1),
                ((SECOND,), len(SYSTEM)),
                ((FIRST, SECOND), history),
            ]:
                assert_as_cold(turn(*parts, max_tokens=6), cached, engine, cold)
        with running(decoder, disk=disk) as engine:
            for parts, cached in [
                ((SECOND, FIRST), len(SYSTEM + SECOND)),
                ((FIRST, SECOND, FIRST), history + len(SECOND)),
                ((FIRST[::-1],), len(SYSTEM)),
            ]:
                assert_as_cold(turn(*parts, max_tokens=6), cached, engine, cold)


def test_a_quantized_kv_cache(pair):
    options = {"kv_bits": 8, "kv_group_size": 32, "quantized_kv_start": 0}
    got = tokens_of(reply(pair, PROMPTS[0], 12, block_size=4, **options))
    assert got == tokens_of(reply(pair, PROMPTS[0], 12, block_size=1, **options))


def request_to(proposer, depth, draw=None):
    features = mx.random.normal((5, 64 * len(proposer.layer_ids)), key=mx.random.key(0))
    (state := proposer.new_state()).observe(random_prompt(5), features)
    return DraftRequest(state, 1, depth, draw)


def test_each_step_follows_the_draft_that_the_walk_takes(kind):
    proposer, noise = proposer_for(tiny_target("qwen3_5"), tiny_of_kind(kind)), Noise(0)
    draw = Draw(0.1, lambda candidates, _: noise.gumbel(candidates.shape))  # new at each call
    followed, real = [], lattices._Chain.extend

    def extend(chain, *row):
        real(chain, *row)
        followed.append(chain.last.item())

    with patch.object(lattices._Chain, "extend", extend):
        (lattice,) = proposer.draft([request_to(proposer, 12, draw)])
    assert walk([(1, lattice.drawn(draw))], TWINS)[0].drafts.tolist() == followed


def test_top_k_is_checked_for_the_type_that_it_gets(kind):
    model, checked, given = tiny_target("qwen3_5"), [], set()
    model.set_dtype(mx.float16)

    def top_k(logits, k):
        given.add((logits.dtype, logits.shape[1], k))
        return TWINS.top_k(logits, k)

    def choose(shapes):
        checked.append((shapes.logits_dtype, shapes.vocab, shapes.top_k))
        return replace(TWINS, top_k=top_k)

    with patch.object(mtp if kind == "mtp" else dflash, "choose_kernels", choose):
        proposer = proposer_for(model, tiny_of_kind(kind))
    proposer.draft([request_to(proposer, 2)])
    assert list(given) == checked


def test_a_head_that_is_wired_otherwise_reads_no_saved_point_of_this_one():
    model, head = tiny_target("qwen3_5"), tiny_head()
    before = fingerprint(Decoder(model, head), CacheOptions(), None)
    head.config = replace(head.config, reads_normed=False)
    assert fingerprint(Decoder(model, head), CacheOptions(), None) != before
