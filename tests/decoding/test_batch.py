"""Sequences that share their cycles give what each gives alone."""

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from mlx_lm.tuner.utils import linear_to_lora_layers

from dflash2_mlx import make_logits_processors, make_sampler, stream_generate
from dflash2_mlx.decoding.decoder import Decoder
from dflash2_mlx.decoding.settings import Settings
from dflash2_mlx.generation import start_alone
from dflash2_mlx.proposers.dflash import DFlashProposer
from dflash2_mlx.proposers.protocol import DraftRequest
from dflash2_mlx.sampling.acceptance import normalised
from dflash2_mlx.sampling.grammar import Constraint, GrammarCompiler
from dflash2_mlx.target.options import CacheOptions
from tests.support.caches import caches_of
from tests.support.graphs import counted_waits
from tests.support.scripted import Scripted, plain_reply, tokens_of
from tests.support.tiny import (
    FAMILIES,
    VOCAB,
    as_dflash1,
    random_prompt,
    randomize,
    tiny_drafter,
    tiny_target,
    tiny_tokenizer,
)

pytestmark = pytest.mark.usefixtures("probed_once")

TREE = {"block_size": 6, "proposal": "tree"}


def run(decoder, requests, joins=None, cache_options=None):
    """Each request is a prompt and its settings, and joins at its cycle in `joins`.

    Gives the sequences, each one's tokens, and each cycle's number of sequences.
    """
    options, joins = cache_options or CacheOptions(), joins or [0] * len(requests)
    sequences = [start_alone(decoder, p, Settings(**each), options) for p, each in requests]
    emitted, sizes = {sequence: [] for sequence in sequences}, []
    while unfinished := [s for s in sequences if not (s.finish_reason or s.error)]:
        batch = [s for s in unfinished if joins[sequences.index(s)] <= len(sizes)]
        for sequence in batch:
            while sequence.is_reading:
                decoder.read(sequence)
        for sequence, tokens in zip(batch, decoder.step(batch), strict=True):
            emitted[sequence] += tokens
        sizes.append(len(batch))
    return sequences, list(emitted.values()), sizes


def assert_same_tokens(tokens, expected, tolerance=2e-4):
    assert [token.id for token in tokens] == tokens_of(expected)
    got = normalised(mx.stack([token.logits for token in tokens]))
    np.testing.assert_allclose(got, np.array([each.logprobs for each in expected]), atol=tolerance)


def failing_after(length):
    def processor(tokens, logits):
        if len(tokens) >= length:
            raise KeyError("its own fault")
        return logits

    return processor


@pytest.mark.parametrize(
    ("family", "bits"), [*((family, None) for family in FAMILIES), ("qwen3_5", 4)]
)
def test_unequal_requests_that_join_leave_and_fail_get_mlx_lms_tokens(family, bits):
    model = tiny_target(family)
    if bits:
        nn.quantize(model, bits=bits)
    prompts = [random_prompt(length, length) for length in (17, 1, 9, 5, 7)]
    kinds = [{"block_size": 5}, TREE, {"block_size": 1}, {"block_size": "auto"}, TREE]
    limits = [20, 18, 5, 12, 9]
    expected = [plain_reply(model, *each) for each in zip(prompts, limits, strict=True)]
    settings = [kind | {"max_tokens": limit} for kind, limit in zip(kinds, limits, strict=True)]
    settings[-1] |= {"processors": [failing_after(len(prompts[-1]) + 4)]}
    scripted = Scripted(model)
    scripted.follow(*(p + tokens_of(reply) for p, reply in zip(prompts, expected, strict=True)))

    requests = list(zip(prompts, settings, strict=True))
    sequences, emitted, sizes = run(scripted.decoder, requests, joins=[0, 0, 1, 3, 2])
    for tokens, reply in zip(emitted[:-1], expected, strict=False):
        assert_same_tokens(tokens, reply)
    assert [type(each.error) for each in sequences] == [type(None)] * 4 + [KeyError]
    assert_same_tokens(emitted[-1], expected[-1][: len(emitted[-1])])
    assert (max(sizes), sizes[0]) == (5, 2)
    assert min(each.acceptance_length for each in sequences[:2]) > 1.3


@pytest.mark.parametrize(
    ("options", "tolerance"),
    [
        ({"max_kv_size": 9}, 2e-4),
        ({"kv_bits": 8, "kv_group_size": 32, "quantized_kv_start": 12}, 0.05),
    ],
    ids=str,
)
def test_bounded_and_quantized_caches(options, tolerance):
    model, prompts = tiny_target(), [random_prompt(length, length) for length in (3, 8, 6)]
    expected = [plain_reply(model, prompt, 16, **options) for prompt in prompts]
    scripted = Scripted(model)
    scripted.follow(*(p + tokens_of(reply) for p, reply in zip(prompts, expected, strict=True)))
    kinds = [{"block_size": 4}, TREE, {"block_size": 1}]
    requests = [(p, kind | {"max_tokens": 16}) for p, kind in zip(prompts, kinds, strict=True)]
    _, emitted, _ = run(scripted.decoder, requests, cache_options=CacheOptions(**options))
    for tokens, reply in zip(emitted, expected, strict=True):
        assert_same_tokens(tokens, reply, tolerance)


def test_a_model_with_an_adapter_packs():
    model = tiny_target("qwen3_5")
    linear_to_lora_layers(model, 4, {"rank": 2, "scale": 1.0, "dropout": 0.0})
    decoder = Decoder(randomize(model), tiny_drafter())
    requests = [(random_prompt(n, n), TREE | {"max_tokens": 5}) for n in (3, 8)]
    assert decoder.target.verdicts.packs
    for (prompt, _), tokens in zip(requests, run(decoder, requests)[1], strict=True):
        assert_same_tokens(tokens, plain_reply(model, prompt, 5))


@pytest.mark.parametrize("exact", [False, True])
def test_a_reply_is_the_same_alone_and_in_company_whatever_its_options(exact):
    grammar = GrammarCompiler(tiny_tokenizer([257]), VOCAB).compile(Constraint("start: /[a-f]+/"))
    kinds = [
        {"sampler": make_sampler(1.0, top_k=20, seed=1), "block_size": "auto"},
        {"sampler": make_sampler(0.7, seed=2), "block_size": 4},
        {"sampler": make_sampler(1.3, top_p=0.9, seed=3), "block_size": 1},
        {"processors": make_logits_processors({5: 3.0}, 1.5)} | TREE,
        {"grammar": grammar, "sampler": make_sampler(1.0, seed=4), "block_size": 3},
        {"sampler": lambda logprobs: mx.argmin(logprobs, axis=-1), "block_size": 3},
        {"block_size": "auto", "proposal": "copy"},
    ]
    requests = [
        (random_prompt(3 + n, n), each | {"max_tokens": 12, "exact": exact})
        for n, each in enumerate(kinds)
    ]
    scripted = Scripted(tiny_target("qwen3_5"))
    scripted.follow()
    alone = [run(scripted.decoder, [each])[0][0].tokens for each in requests]
    scripted.follow(*alone, skill=0.8)
    together, _, sizes = run(scripted.decoder, requests)
    assert [sequence.tokens for sequence in together] == alone
    assert sizes[0] == len(kinds)
    assert together[3].acceptance_length > 1.3


@pytest.mark.parametrize("changes", [{}, as_dflash1(), {"sample_from_anchor": True}])
def test_the_drafter_gives_each_of_a_batch_the_lattice_that_it_gives_alone(changes):
    proposer = DFlashProposer(tiny_target(), tiny_drafter(**changes))
    states = [proposer.new_state() for _ in range(3)]
    for seed, (state, rows) in enumerate(zip(states, (30, 1, 6), strict=True)):
        state.observe([], mx.random.normal((rows, 192), key=mx.random.key(seed)))
    anchors, depths = [5, 6, 7], [3, 1, 7]
    alone = [
        proposer.draft([DraftRequest(state.copy(), *rest)])[0]
        for state, *rest in zip(states, anchors, depths, strict=True)
    ]
    together = proposer.draft(list(map(DraftRequest, states, anchors, depths)))
    for got, expected in zip(together, alone, strict=True):
        # Sorted, as rounding may swap two candidates that nearly tie.
        assert np.sort(got.candidates).tolist() == np.sort(expected.candidates).tolist()
        scores = (np.sort(each.scores.flatten(1)) for each in (got, expected))
        np.testing.assert_allclose(*scores, atol=2e-3)


def test_plain_steps_of_a_batch_are_pipelined_while_others_join_and_leave():
    model, prompts = tiny_target("qwen3_5"), [random_prompt(n, n) for n in (4, 9, 2)]
    requests = [(p, {"max_tokens": limit}) for p, limit in zip(prompts, (14, 6, 7), strict=True)]
    decoder, started = Decoder(model), []
    step = decoder.step

    def watched(batch):
        started.append(sum(bool(sequence.started_block) for sequence in batch))
        return step(batch)

    decoder.step = watched
    _, emitted, sizes = run(decoder, requests, joins=[0, 0, 4])
    for (prompt, settings), tokens in zip(requests, emitted, strict=True):
        assert_same_tokens(tokens, plain_reply(model, prompt, settings["max_tokens"]))
    assert list(zip(sizes, started, strict=True))[:5] == [(2, 0), (2, 0), (2, 2), (2, 2), (3, 2)]


def test_no_kv_buffer_is_replaced_when_a_request_joins_or_leaves():
    decoder = Decoder(tiny_target(), tiny_drafter())
    stays, guest = (
        start_alone(decoder, random_prompt(n), Settings(4), CacheOptions()) for n in (20, 300)
    )
    for sequence in (stays, guest):
        decoder.read(sequence)

    def buffers():
        stays.prefix.close_block()
        mx.eval(caches_of(stays.prefix).arrays)
        mx.synchronize()
        return [np.asarray(entry.keys).ctypes.data for entry in caches_of(stays.prefix).entries]

    before = buffers()
    for batch in ([stays], [stays, guest], [guest, stays], [stays]):
        decoder.step(batch)
        assert [entry.keys.shape[2] for entry in caches_of(stays.prefix).entries] == [512] * 4
        assert buffers() == before


def test_a_batch_waits_twice_at_most():
    decoder = Decoder(tiny_target("qwen3_5"), tiny_drafter())
    kinds = [{"block_size": 4, "sampler": make_sampler(1.0)}, TREE, {"block_size": "auto"}, {}]
    batch = [start_alone(decoder, [1], Settings(**each), CacheOptions()) for each in kinds * 2]
    decoder.step(batch)
    with counted_waits() as waits:
        decoder.step(batch)
    assert waits == ["eval"] * 2


@pytest.mark.parametrize("block_size", ["auto", 9])
@pytest.mark.parametrize("family", ["qwen3_5", "gemma4"])
def test_copies_need_no_drafter(family, block_size):
    # With so few tokens, a greedy reply soon runs in a loop.
    model, bias = tiny_target(family), make_logits_processors({7: 30.0, 8: 30.0})
    expected = plain_reply(model, [1, 2], 50, logits_processors=bias)
    options = {"proposal": "copy", "block_size": block_size, "logits_processors": bias}
    got = list(stream_generate(model, tiny_tokenizer(), [1, 2], 50, **options))
    assert tokens_of(got) == tokens_of(expected)
    assert block_size == "auto" or any(response.from_draft for response in got)
    plain = stream_generate(model, tiny_tokenizer(), [1, 2], 20, logits_processors=bias)
    assert not any(response.from_draft for response in plain)
