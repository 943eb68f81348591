"""Seeded replies in any company against their solo plain runs, on a device that rounds by rows."""

from concurrent.futures import Future
from dataclasses import replace
from itertools import cycle
from random import Random
from unittest.mock import patch

import mlx.core as mx
import pytest

from dflash2_mlx import make_logits_processors, make_sampler
from dflash2_mlx.decoding.decoder import Decoder
from dflash2_mlx.sampling.grammar import Constraint, GrammarCompiler
from tests.support.rounding import in_precision, rounding_by_rows
from tests.support.scripted import Scripted
from tests.support.soak import sized
from tests.support.tiny import VOCAB, random_prompt, shallow_pair, tiny_tokenizer

from .running import Recorded, running

pytestmark = pytest.mark.usefixtures("probed_once")

REPLIES, TOKENS = sized(12, soak=200), sized(10, soak=24)
SYSTEM = random_prompt(19)
# The lists' lengths share no factor, so that each value meets each other in the long run.
SAMPLING = [
    {"temp": 0},
    {"temp": 0.7, "top_k": 20, "top_p": 0.8},
    {"temp": 1},
    {"temp": 1.2, "top_k": 50, "min_p": 0.05},
    {"temp": 0.9, "top_p": 0.9, "xtc_probability": 0.5},
]
DRAFTING = [
    {"block_size": "auto"},
    {"block_size": 2},
    {"block_size": 9, "proposal": "tree"},
    {"block_size": 1},
    {"block_size": 20, "proposal": "tree"},
    {"block_size": 6},
    {"block_size": "auto", "proposal": "copy"},
]


def requests():
    """Prompts with their points, and the settings that choose their tokens."""
    grammar = GrammarCompiler(tiny_tokenizer([257]), VOCAB).compile(
        Constraint("start: /[a-z]{99}/")
    )
    penalties = make_logits_processors({5: 3.0}, 1.3, frequency_penalty=0.3)
    extras = [{}, {"processors": penalties}, {}, {"grammar": grammar}]
    for seed, sampling, extra in zip(range(REPLIES), cycle(SAMPLING), cycle(extras)):
        prompt = SYSTEM + random_prompt(Random(seed).randint(4, 18), seed)
        settings = {"sampler": make_sampler(**sampling, seed=seed), "max_tokens": TOKENS} | extra
        yield prompt, (len(SYSTEM), len(prompt) - 3), settings | {"prefill_step_size": 16}


def bits(recorded):
    return [replace(token, from_draft=False) for token in recorded.wait().emitted]


def compared(family, precision, exact):
    """For each request: its reply alone, cold and with no drafter, and its reply in the crowd."""
    asked, proposer = list(requests()), Future()

    def pair():
        model, drafter = shallow_pair(family)
        mx.eval(in_precision(model, precision).parameters())
        return model, drafter

    def drafted():
        proposer.set_result(Scripted(*pair()))
        return proposer.result().decoder

    def job(prompt, points, settings, **more):
        return Recorded(prompt, points, 3, **{"exact": exact} | settings | more)

    with rounding_by_rows():
        with running(lambda: Decoder(pair()[0]), max_cached=0) as engine:
            alone = [job(prompt, (), own, block_size=1).on(engine) for prompt, _, own in asked]
        crowd = [job(*each, **drafting) for each, drafting in zip(asked, cycle(DRAFTING))]
        others = [job(*each, exact=False, block_size=3) for each in asked[::4]]
        Random(0).shuffle(everyone := crowd + others)
        step = patch.object(Decoder, "step", autospec=True, side_effect=Decoder.step)
        with running(drafted, max_live=10, max_waiting=len(everyone)) as engine, step as steps:
            texts = (each.job.prompt.tokens + each.tokens for each in alone)
            proposer.result().follow(*texts, skill=0.8)
            engine.submit([each.job for each in everyone])
            for each in everyone:
                each.wait()
    assert all(len(each.tokens) == TOKENS for each in everyone)
    assert max(len(call.args[1]) for call in steps.call_args_list) > 4
    assert sum(token.from_draft for each in crowd for token in each.emitted) > REPLIES
    assert any(each.cached for each in crowd)
    return list(zip(alone, crowd, strict=True))


@pytest.mark.parametrize(
    ("family", "precision"),
    sized(
        [("qwen3_5", "4 bits")],
        soak=[("qwen3_5", "4 bits"), ("qwen3", "bfloat16"), ("qwen3_5_moe", "float16")],
    ),
)
def test_each_equals_its_solo_plain_run_to_the_bit(family, precision):
    for alone, in_crowd in compared(family, precision, exact=None):
        assert bits(in_crowd) == bits(alone)


def test_without_it_some_differ():
    pairs = compared("qwen3_5", "4 bits", exact=False)
    other_bits = sum(bits(alone) != bits(in_crowd) for alone, in_crowd in pairs)
    other_texts = sum(alone.tokens != in_crowd.tokens for alone, in_crowd in pairs)
    print(f"Of {REPLIES} replies, {other_bits} have other bits and {other_texts} other tokens.")
    assert other_bits > REPLIES / 2
    assert other_texts >= sized(0, soak=1)
