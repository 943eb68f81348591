"""From the image files to mlx-vlm's recorded tokens and logits, by every way of decoding."""

import copy
from dataclasses import replace

import mlx.core as mx
import numpy as np
import pytest

from dflash2_mlx import stream_generate
from dflash2_mlx.decoding.decoder import Decoder
from dflash2_mlx.decoding.prompt import Prompt
from dflash2_mlx.decoding.settings import Settings
from dflash2_mlx.engine.prefix_cache import PrefixCache
from dflash2_mlx.generation import start_alone, with_images
from dflash2_mlx.images.layout import positions
from dflash2_mlx.images.reader import ImageReader
from dflash2_mlx.images.vision import vision_of
from dflash2_mlx.sampling.acceptance import normalised
from dflash2_mlx.target.options import CacheOptions
from dflash2_mlx.target.reading import Chunk
from dflash2_mlx.target.target import Target
from tests.support.caches import caches_of
from tests.support.scripted import PLANNED, Scripted
from tests.support.tiny import tiny_drafter

from .seeing import FILES, noise

IMAGE = "<|vision_start|><|image_pad|><|vision_end|>"
TEXT = f"See {IMAGE} or {IMAGE}: why?"
REPLY = 12
SETTINGS = Settings(4, max_tokens=REPLY)


@pytest.fixture(scope="module")
def scripted(reference):
    return Scripted(reference[0], tiny_drafter(vocab_size=128))


@pytest.fixture
def decoder(scripted, cases):
    """Its drafts are right for 0 to 3 tokens in turn."""
    scripted.follow(whole_text(cases), lengths=range(4), block_size=4)
    return scripted.decoder


def whole_text(cases):
    return cases["input_ids"].tolist() + cases["reply"].tolist()


def prompt_of(reference, images=FILES, text=TEXT, max_pixels=None):
    model, tokenizer = reference
    return with_images(tokenizer.encode(text), ImageReader(vision_of(model), max_pixels), images)


def assert_recorded(cases, tokens, logits):
    assert tokens == cases["reply"].tolist()
    expected = normalised(cases["logits"][-REPLY - 1 : -1])
    np.testing.assert_allclose(normalised(mx.stack(logits)), expected, rtol=0, atol=1e-4)


def finish(decoder, *sequences):
    """Each one's tokens and logits, from cycles that they share."""
    emitted = {sequence: [] for sequence in sequences}
    for sequence in sequences:
        while sequence.is_reading:
            decoder.read(sequence)
    while batch := [sequence for sequence in sequences if not sequence.finish_reason]:
        for sequence, tokens in zip(batch, decoder.step(batch), strict=True):
            assert sequence.error is None
            emitted[sequence] += tokens
    return [([t.id for t in each], [t.logits for t in each]) for each in emitted.values()]


def cached_turn(decoder, cache, prompt):
    """(tokens that were cached, reply)"""
    entry = cache.take(found := cache.find(prompt.key, []))
    (reply,) = finish(decoder, sequence := entry.start(decoder, prompt, SETTINGS, None))
    entry.add(sequence.saved)
    cache.give_back(entry)
    return found.length, reply


def test_tokens_and_positions(reference, cases):
    prompt = prompt_of(reference)
    assert prompt.tokens == cases["input_ids"].tolist()
    assert positions(prompt.spans, 0, len(prompt.tokens)).tolist() == cases["positions"].tolist()
    assert sum(span.shift for span in prompt.spans) == cases["delta"].item()


@pytest.mark.parametrize("chunk", [1, 7, 64])
def test_the_logits_of_every_row_of_the_prompt(reference, cases, chunk):
    model, prompt = reference[0], prompt_of(reference)
    target = Target(model, [3])
    cache = target.new(CacheOptions())
    hidden = []
    for start in range(0, len(prompt.tokens), chunk):
        tokens = prompt.tokens[start : start + chunk]
        images = vision_of(model).rows(prompt.images, start, start + len(tokens))
        hidden.append(target.read(cache, mx.array(tokens), images))
    logits = target.parts.head(model.model.norm(mx.concatenate(hidden)))
    np.testing.assert_allclose(logits, cases["logits"][:-REPLY], rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    "options", [{"block_size": 1}, {"block_size": 4}, {"proposal": "copy"}, *PLANNED[:3]], ids=str
)
@pytest.mark.parametrize("chunk", [7, 2048])
def test_the_reply(reference, scripted, cases, options, chunk):
    options = scripted.follow(whole_text(cases), lengths=range(4), **options)
    got = list(
        stream_generate(*reference, TEXT, REPLY, images=FILES, prefill_step_size=chunk, **options)
    )
    assert_recorded(cases, [each.token for each in got], [each.logprobs for each in got])
    if options.get("block_size", 1) != 1:
        assert any(each.from_draft for each in got)
    if options.get("proposal") == "tree":
        assert any(outcome.branches for outcome in scripted.outcomes)


@pytest.mark.parametrize(
    "settings", [SETTINGS, Settings(9, "tree", REPLY), Settings(1, None, REPLY)]
)
def test_a_batch_whose_sequences_have_different_shifts(reference, scripted, cases, settings):
    scripted.follow(whole_text(cases))
    decoder = scripted.decoder
    prompts = [
        Prompt([5, 6, 7]),
        prompt_of(reference),
        prompt_of(reference, [noise()], f"{IMAGE}?"),
    ]

    def started():
        return [start_alone(decoder, prompt, settings, CacheOptions()) for prompt in prompts]

    assert decoder.target.verdicts.packs
    together = finish(decoder, *started())
    assert_recorded(cases, *together[1])
    for sequence, (_, logits) in zip(started(), together, strict=True):
        np.testing.assert_allclose(finish(decoder, sequence)[0][1], logits, atol=1e-4)


def test_the_second_image_arrives_after_a_cached_turn(reference, decoder, cases):
    cache = PrefixCache(lambda: decoder.new_prefix(CacheOptions()))
    first = prompt_of(reference, FILES[:1], f"See {IMAGE} or ")
    cached_turn(decoder, cache, first)
    cached, reply = cached_turn(decoder, cache, prompt_of(reference))
    assert cached == len(first.tokens) - 1
    assert_recorded(cases, *reply)


def test_a_prefix_that_ends_inside_an_image_needs_only_its_caches(reference, decoder, cases):
    prompt = prompt_of(reference)
    length = prompt.spans[1].start + 3
    earlier = start_alone(decoder, prompt, SETTINGS, CacheOptions())
    decoder.read(earlier, Chunk(length))
    assert earlier.prefix.key == prompt.key[:length]

    prefix = decoder.new_prefix(CacheOptions(), only_for=SETTINGS)
    prefix.tokens, prefix.states = prompt.tokens[:length], earlier.prefix.states
    caches_of(prefix).entries = copy.deepcopy(caches_of(earlier.prefix).entries)
    assert_recorded(cases, *finish(decoder, decoder.start(prefix, prompt, SETTINGS))[0])


def test_two_images_of_one_size_share_no_prefix(reference, decoder):
    cache = PrefixCache(lambda: decoder.new_prefix(CacheOptions()))
    one, other = (prompt_of(reference, [noise(seed)], f"See {IMAGE} why?") for seed in (1, 2))
    assert one.tokens == other.tokens
    assert all(-(2**63) <= number < 2**63 for number in one.key)
    before = one.spans[0].start
    cached_turn(decoder, cache, replace(one, save_points=(before, before + 1, len(one.tokens) - 1)))
    assert cached_turn(decoder, cache, other)[0] == before
    assert cached_turn(decoder, cache, Prompt(one.tokens))[0] == before
    assert cached_turn(decoder, cache, one)[0] == len(one.tokens) - 1


def test_the_key_follows_the_scaling(reference):
    large, small = (prompt_of(reference, [noise()], f"{IMAGE}?", most) for most in (None, 256))
    assert [span.stop - span.start for span in (*large.spans, *small.spans)] == [15, 2]
    assert large.key[1] != small.key[1]


def test_an_image_is_encoded_once(reference, decoder, monkeypatch):
    family, calls = decoder.vision.family, []
    encode = family.encode
    monkeypatch.setattr(family, "encode", lambda *given: calls.append(1) or encode(*given))
    cache = PrefixCache(lambda: decoder.new_prefix(CacheOptions()))
    prompt = prompt_of(reference, [noise(7)], f"See {IMAGE} why?")
    finish(
        decoder,
        start_alone(decoder, prompt, Settings(1, None, 1, prefill_step_size=4), CacheOptions()),
    )
    cached_turn(decoder, cache, prompt)
    decoder.vision._features.clear()
    cached_turn(decoder, cache, prompt)
    assert len(calls) == 1


def test_no_proposer_drafts_a_placeholder(reference, monkeypatch):
    decoder = Decoder(reference[0], tiny_drafter(vocab_size=128))
    placeholder, drafted = decoder.vision.placeholder, []
    draft, verify = decoder.proposer.draft, decoder.verify

    def keen_on_it(*arguments):
        (lattice,) = draft(*arguments)
        lattice.candidates[:, 0], lattice.scores[..., 0] = placeholder, 100.0
        return [lattice]

    def watched(batch, blocks):
        drafted.extend(blocks[0].drafts.tolist())
        verify(batch, blocks)

    monkeypatch.setattr(decoder.proposer, "draft", keen_on_it)
    monkeypatch.setattr(decoder, "verify", watched)
    prompt = prompt_of(reference)
    for settings in (SETTINGS, Settings(6, "tree", REPLY)):
        finish(decoder, sequence := start_alone(decoder, prompt, settings, CacheOptions()))
    assert drafted and placeholder not in drafted

    (state := decoder.drafting.copier.new_state()).observe([*sequence.tokens, *b"Se"])
    (copies,) = decoder.drafting.copier.draft([(state, ord("e"), 8)])
    path, found = (), copies.find(())
    while found and len(path) < len(prompt.tokens):
        found = copies.follow(found, path := (*path, found.token))
    assert list(path) == prompt.tokens[3 : prompt.spans[0].start]
