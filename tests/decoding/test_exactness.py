"""mlx-lm's tokens and log-probabilities, whatever is accepted."""

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from mlx_lm import sample_utils

from dflash2_mlx import make_logits_processors, make_sampler, stream_generate
from tests.support.scripted import (
    PLANNED,
    Scripted,
    assert_equals_mlx_lm,
    assert_same_reply,
    plain_reply,
    tokens_of,
)
from tests.support.soak import combinations, sized
from tests.support.tiny import (
    CACHE_KINDS,
    FAMILIES,
    random_prompt,
    tiny_drafter,
    tiny_target,
    tiny_tokenizer,
)

pytestmark = pytest.mark.usefixtures("probed_once")

PROMPT = random_prompt(30)
PENALTIES = {
    "logit_bias": {7: 1.5, 100: -2.0, 200: 2.0},
    "repetition_penalty": 1.4,
    "repetition_context_size": 6,
    "presence_penalty": 0.6,
    "presence_context_size": 3,
    "frequency_penalty": 0.3,
    "frequency_context_size": 50,
}
# Convolution layers, whose kind of cache we do not know.
LFM2 = {
    "layer_types": ["conv", "full_attention"] * 2,
    "norm_eps": 1e-6,
    "conv_bias": False,
    "conv_L_cache": 3,
    "block_dim": 64,
    "block_ff_dim": 128,
    "block_multiple_of": 64,
    "block_ffn_dim_multiplier": 1.0,
    "block_auto_adjust_ff_dim": False,
}
BOTH_KINDS = ["qwen3", "qwen3_5"]


@pytest.mark.parametrize("family", FAMILIES)
def test_greedy_with_a_prompt_of_several_chunks(family):
    assert_equals_mlx_lm(tiny_target(family), PROMPT, prefill_step_size=8)


def test_with_mlx_lms_functions_compiled(compiled):
    assert_equals_mlx_lm(tiny_target(sized("qwen3", soak="qwen3_5")), PROMPT)


@combinations(family=BOTH_KINDS, block_size=[11, 2])
def test_blocks_below_and_above_the_trained_size(family, block_size):
    assert_equals_mlx_lm(tiny_target(family), PROMPT, block_size=block_size)


@pytest.mark.parametrize("family", sized(CACHE_KINDS, soak=FAMILIES))
def test_a_prompt_of_one_token(family):
    assert_equals_mlx_lm(tiny_target(family), [5])


@pytest.mark.parametrize("make", [make_logits_processors, sample_utils.make_logits_processors])
@combinations(family=BOTH_KINDS, sampler=[make_sampler(temp=0.8, top_k=1), None])
def test_penalties_and_bias(family, make, sampler):
    assert_equals_mlx_lm(
        tiny_target(family),
        PROMPT,
        ours={"logits_processors": make(**PENALTIES), "sampler": sampler},
        logits_processors=sample_utils.make_logits_processors(**PENALTIES),
    )


@pytest.mark.parametrize("start", [0, 41])
@combinations(family=BOTH_KINDS, planned=[{"block_size": 4}, *PLANNED[:3]])
def test_quantized_kv(family, start, planned):
    options = {"kv_bits": 8, "kv_group_size": 32, "quantized_kv_start": start}
    model, count = tiny_target(family), sized(24, soak=70)
    expected = plain_reply(model, PROMPT, count, **options)
    script = {"lengths": [4, 4, 4, 0, 2] if start == 0 else [4], "skill": 0.8}
    ours = Scripted(model).follow(PROMPT + tokens_of(expected), **script, **options | planned)
    got = list(stream_generate(model, tiny_tokenizer(), PROMPT, count, **ours))
    assert tokens_of(got) == tokens_of(expected)

    def error(reply):
        return np.mean([abs(a.logprobs - b.logprobs) for a, b in zip(got, reply, strict=True)])

    # A value on the edge of a bucket may round either way; an unquantized cache is far further off.
    assert error(expected) < 0.25 * error(plain_reply(model, PROMPT, count))


@pytest.mark.parametrize("size", [5, 16, 45])
def test_max_kv_size_keeps_its_pinned_rows_in_view(size):
    assert_equals_mlx_lm(tiny_target("qwen3"), PROMPT, max_kv_size=size)


@pytest.mark.parametrize(
    ("family", "tied"),
    [
        ("qwen3", True),
        *sized(
            [("qwen3_5_moe", False), ("gemma4", False)],
            soak=[("qwen3_5", True), *((name, False) for name in FAMILIES)],
        ),
    ],
)
def test_a_quantized_target(family, tied):
    model = tiny_target(family, tie_word_embeddings=tied)
    nn.quantize(model, bits=4)
    assert_equals_mlx_lm(model, PROMPT)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("qwen2", {}),
        ("gemma3_text", {"sliding_window": 12, "sliding_window_pattern": 2}),
        ("lfm2", LFM2),
    ],
)
def test_other_models_that_pass_the_probe(family, changes):
    assert_equals_mlx_lm(tiny_target(family, **changes), PROMPT, trees=family != "lfm2")


@combinations(
    family=BOTH_KINDS,
    options=[{"block_size": 4}, {"block_size": 1}, {"draft_model": None}, *PLANNED],
)
def test_unscripted_and_plain(family, options):
    model, count = tiny_target(family), sized(12, soak=30)
    options = {"draft_model": tiny_drafter(bits=4)} | options
    got = list(stream_generate(model, tiny_tokenizer(), PROMPT, count, **options))
    assert_same_reply(got, plain_reply(model, PROMPT, count))


@pytest.mark.parametrize("planned", [{"block_size": 6}, {"block_size": 1}, *PLANNED], ids=str)
def test_a_callers_functions_see_exactly_the_emitted_tokens_in_turn(planned):
    model, histories, sampled = tiny_target(sized("qwen3", soak="qwen3_5")), [], []
    reply = tokens_of(plain_reply(model, PROMPT, 23))

    def processor(tokens, logits):
        histories.append(tokens.tolist())
        return logits

    def sampler(logprobs):
        sampled.append(logprobs.shape)
        return mx.argmax(logprobs, axis=-1)

    options = {"sampler": sampler, "logits_processors": [processor]} | planned
    options = Scripted(model).follow(PROMPT + reply, lengths=[2, 0, 5], **options)
    list(stream_generate(model, tiny_tokenizer(), PROMPT, 23, **options))
    assert histories == [PROMPT + reply[:count] for count in range(23)]
    assert sampled == [(1, 260)] * 23


def test_two_generations_on_one_pair_are_independent():
    model, drafter = tiny_target("qwen3_5"), tiny_drafter()
    prompts = [random_prompt(20, seed) for seed in (1, 2)]
    streams = [stream_generate(model, tiny_tokenizer(), p, 25, drafter) for p in prompts]
    for prompt, got in zip(prompts, zip(*zip(*streams, strict=True), strict=True), strict=True):
        assert_same_reply(got, plain_reply(model, prompt, 25))
