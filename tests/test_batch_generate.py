import copy
import inspect

import mlx.core as mx
import mlx_lm
import numpy as np
import pytest
from mlx_lm.generate import BatchGenerator, BatchResponse
from mlx_lm.models.cache import make_prompt_cache

from dflash2_mlx import DFlashError, batch_generate
from tests.support.scripted import Scripted, plain_reply, tokens_of
from tests.support.tiny import random_prompt, tiny_drafter, tiny_target, tiny_tokenizer

pytestmark = pytest.mark.usefixtures("probed_once")

PROMPTS = [random_prompt(length, length) for length in (12, 1, 5)]
EVERYTHING = {"return_prompt_caches": True, "return_token_ids": True, "return_logprobs": True}


def test_we_take_all_of_mlx_lms_arguments():
    ours, theirs = (
        inspect.signature(f).parameters for f in (batch_generate, mlx_lm.batch_generate)
    )
    named = [(name, each.default) for name, each in theirs.items() if name != "kwargs"]
    assert [(name, each.default) for name, each in ours.items()][: len(named)] == named
    assert set(inspect.signature(BatchGenerator).parameters) - set(ours) == {"stop_tokens"}


def test_prompts_may_be_a_generator_and_empty_arguments_are_the_defaults():
    arguments = (tiny_target("qwen3"), tiny_tokenizer(), iter(PROMPTS[:1]), [], None)
    assert batch_generate(*arguments).stats.generation_tokens == 128


@pytest.mark.parametrize(
    "options",
    [{"block_size": 4}, {"completion_batch_size": 2}, {"draft_model": None}, {"proposal": "copy"}],
    ids=str,
)
def test_the_result_is_mlx_lms(options):
    model, limits = tiny_target("qwen3_5"), [14, 9, 1]
    replies = [tokens_of(plain_reply(model, prompt, 14)) for prompt in PROMPTS]
    arguments = (model, tiny_tokenizer([replies[0][7]]), PROMPTS, None, limits)
    expected = mlx_lm.batch_generate(*arguments, **EVERYTHING)
    scripted = Scripted(model).follow(*(p + r for p, r in zip(PROMPTS, replies, strict=True)))
    got = batch_generate(*arguments, **EVERYTHING, **scripted | options)

    assert isinstance(got, BatchResponse)
    assert (got.texts, got.token_ids) == (expected.texts, expected.token_ids)
    assert len(got.token_ids[0]) < 8
    np.testing.assert_allclose(*(np.concatenate(r.logprobs) for r in (got, expected)), atol=2e-4)
    for name in ("prompt_tokens", "generation_tokens"):
        assert getattr(got.stats, name) == getattr(expected.stats, name)
    assert min(got.stats.generation_tps, got.stats.prompt_tps, got.stats.peak_memory) > 0
    for caches in zip(got.caches, expected.caches, strict=True):
        np.testing.assert_allclose(*(model(mx.array([[9]]), cache=c) for c in caches), atol=2e-4)


def test_the_callers_caches_are_continued_and_left_as_they_were(capsys):
    model, start = tiny_target("qwen3_5"), random_prompt(6)
    cache = make_prompt_cache(model)
    model(mx.array([start]), cache=cache)
    before = copy.deepcopy(cache)
    options = {"draft_model": tiny_drafter(), "block_size": 3, "return_token_ids": True}
    got = batch_generate(model, tiny_tokenizer(), PROMPTS, [cache, cache, None], 5, True, **options)
    whole = [start + PROMPTS[0], start + PROMPTS[1], PROMPTS[2]]
    assert got.token_ids == [tokens_of(plain_reply(model, prompt, 5)) for prompt in whole]
    assert (got.caches, got.logprobs) == (None, None)
    assert mx.array_equal(*(model(mx.array([[9]]), cache=each) for each in (cache, before)))
    assert capsys.readouterr().out.startswith("15 tokens at ")


def test_no_prompts_give_no_texts():
    assert batch_generate(tiny_target(), tiny_tokenizer(), []).texts == []


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prompts": "hello"}, "list of prompts"),
        ({"prompts": [1, 2]}, "list of prompts"),
        ({"prompts": [[1], []]}, "prompt is empty"),
        ({"prompts": [[1], [999]]}, "token id 999"),
        ({"max_tokens": [1, 2]}, "an item for each of the 3 prompts"),
        ({"max_tokens": [1, 2, 0]}, "max_tokens"),
        ({"prompt_caches": [None]}, "an item for each of the 3 prompts"),
        ({"prompt_caches": [None, None, []]}, "list of 4 caches"),
        ({"completion_batch_size": 0}, "completion_batch_size"),
        ({"block_size": 4}, "needs a drafter"),
    ],
)
def test_bad_arguments_are_refused_by_name(options, message):
    with pytest.raises(DFlashError, match=message):
        batch_generate(tiny_target(), tiny_tokenizer(), **{"prompts": PROMPTS} | options)
