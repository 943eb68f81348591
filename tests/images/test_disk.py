"""Saved points after an image, or inside one, across a restart."""

import shutil
from dataclasses import replace

import mlx.core as mx
import numpy as np
import pytest

from dflash2_mlx import load
from dflash2_mlx.decoding.decoder import Decoder
from dflash2_mlx.engine import entry
from dflash2_mlx.engine.disk import points
from dflash2_mlx.engine.disk.fingerprint import fingerprint
from dflash2_mlx.images.families import Qwen
from dflash2_mlx.sampling.acceptance import normalised
from dflash2_mlx.target.options import CacheOptions
from tests.engine.running import Recorded, running
from tests.engine.test_prefix_cache import with_lattices
from tests.support import edit_json
from tests.support.rounding import rounding_by_rows
from tests.support.tiny import tiny_drafter

from .seeing import FILES, REFERENCE, VOCAB, noise
from .test_reference import IMAGE, REPLY, prompt_of

pytestmark = pytest.mark.usefixtures("probed_once")


def decoder_of(folder=REFERENCE / "model", vocab_size=128):
    return Decoder(load(folder, False)[0], tiny_drafter(vocab_size=vocab_size))


def job_for(prompt, *save_points, **settings):
    recorded = Recorded([], top_logprobs=0, **settings)
    recorded.job.prompt = replace(prompt, save_points=save_points).cut_for(recorded.job.settings)
    return recorded


def logprobs(recorded):
    return [token.logprob for token in recorded.emitted]


@pytest.fixture
def start(tmp_path, monkeypatch):
    monkeypatch.setattr(points, "_SEGMENT", 8)
    return lambda decoder=decoder_of: running(decoder, disk=(tmp_path / "prefixes", 10**9))


@pytest.fixture
def encodings(monkeypatch):
    """The tokens of each image that goes through the tower."""
    real, sizes = Qwen.encode, []

    def encode(*given):
        sizes.append(len(features := real(*given)))
        return features

    monkeypatch.setattr(Qwen, "encode", encode)
    return sizes


@pytest.mark.parametrize(
    ("image", "past_its_start", "encoded"),
    [(0, 7, [15, 8]), (0, 17, [8]), (1, 3, [8]), (1, 10, [])],
    ids=["inside the first", "between", "inside the second", "after both"],
)
def test_a_restored_point_gives_the_recorded_reply(
    start, reference, cases, encodings, image, past_its_start, encoded
):
    prompt = prompt_of(reference)
    length = prompt.spans[image].start + past_its_start
    with start() as engine:
        job_for(prompt, length, max_tokens=1).on(engine)
    encodings.clear()
    with start() as engine:
        warm = job_for(prompt, max_tokens=REPLY).on(engine)
    assert (warm.cached, warm.tokens, encodings) == (length, cases["reply"].tolist(), encoded)
    expected = normalised(cases["logits"][-REPLY - 1 : -1]).max(axis=-1)
    np.testing.assert_allclose(logprobs(warm), expected, rtol=0, atol=1e-4)


def test_an_exact_prompt_that_goes_on_inside_an_image_has_a_cold_readings_bits(start, reference):
    def decoder():
        return Decoder(load(REFERENCE / "model", False, dtype="bfloat16")[0])

    prompt, exact = prompt_of(reference), {"exact": True, "prefill_step_size": 8, "block_size": 1}
    inside = prompt.spans[0].stop - 1
    cold, warm = (job_for(prompt, inside, max_tokens=3, **exact) for _ in range(2))
    with rounding_by_rows():
        for each in (cold, warm):
            with start(decoder) as engine:
                each.on(engine)
    assert prompt.spans[0].start < warm.cached == inside - inside % 8
    assert warm.emitted == cold.emitted


@pytest.mark.parametrize("family", ["qwen3_5", "muse_glimmer"])
def test_after_a_restart_only_the_same_image_at_the_same_size_is_a_hit(
    start, seeing_folder, family
):
    pair = load(folder := seeing_folder(family), False)[:2]
    text = f"See {IMAGE if family == 'qwen3_5' else '<|patch|>'} and say why."

    def decoder():
        return decoder_of(folder, VOCAB)

    def replies(engine, *images):
        prompts = [prompt_of(pair, [noise(seed)], text, most) for seed, most in images]
        return [with_lattices(job_for(prompt, max_tokens=4), engine) for prompt in prompts]

    # The second has the first's tokens, and its own segments are read back in the third run.
    first, other, smaller = (0, None), (1, None), (0, 512)
    with start(decoder) as engine:
        (cold,) = replies(engine, first)
    with start(decoder) as engine:
        other_cold, smaller_cold = replies(engine, other, smaller)
    with start(decoder) as engine:
        warm = replies(engine, first, other)
    assert (other_cold[0].cached, smaller_cold[0].cached) == (0, 0)
    for (got, scores), (expected, cold_scores) in zip(warm, (cold, other_cold), strict=True):
        assert (got.cached, got.tokens) == (len(got.job.prompt.tokens) - 1, expected.tokens)
        np.testing.assert_allclose(logprobs(got), logprobs(expected), atol=1e-4)
        np.testing.assert_allclose(scores, cold_scores, atol=1e-4)


def test_a_long_turns_point_inside_an_image_serves_only_that_image(reference, cases, monkeypatch):
    prompt = prompt_of(reference)
    inside = prompt.spans[1].start + 3
    monkeypatch.setattr(entry, "_inside", lambda *_: (inside,))
    edited = replace(prompt, tokens=[*prompt.tokens[:-3], 5, 5, 5])
    other = prompt_of(reference, [FILES[0], noise(0, 16, 32)])
    assert other.tokens == prompt.tokens
    with running(decoder_of) as engine:
        _, missed, hit = (job_for(each).on(engine) for each in (edited, other, prompt))
    assert (missed.cached, hit.cached, hit.tokens) == (0, inside, cases["reply"].tolist())


def test_the_tower_and_its_processor_are_in_the_fingerprint(tmp_path):
    def of(folder):
        return fingerprint(Decoder(load(folder, False)[0]), CacheOptions(), None)

    same, tuned, rescaled = (shutil.copytree(REFERENCE / "model", tmp_path / n) for n in "abc")
    weights = mx.load(str(same / "model.safetensors"))
    weights[max(name for name in weights if "vis" in name)] *= 1.001
    mx.save_safetensors(str(tuned / "model.safetensors"), weights, {"format": "mlx"})
    edit_json(rescaled / "preprocessor_config.json", image_mean=[0.4] * 3)
    assert of(same) == of(REFERENCE / "model")
    assert len({of(same), of(tuned), of(rescaled)}) == 3


def test_an_image_has_another_key_under_another_mlx_vlm(reference, monkeypatch):
    before = prompt_of(reference).key
    monkeypatch.setattr("dflash2_mlx.images.reader.version", lambda _: "0.0.1")
    assert prompt_of(reference).key != before
