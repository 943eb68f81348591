"""The Python interface."""

import inspect
import threading
from dataclasses import fields

import mlx.core as mx
import mlx_lm
import numpy as np
import pytest
from mlx_lm import sample_utils
from mlx_lm.generate import GenerationResponse, generate_step, speculative_generate_step
from mlx_lm.models.cache import make_prompt_cache

import dflash2_mlx
from dflash2_mlx import DFlashError, generate, make_logits_processors, make_sampler, stream_generate
from tests.support.scripted import Scripted, plain_reply, tokens_of
from tests.support.tiny import tiny_drafter, tiny_target, tiny_tokenizer

pytestmark = pytest.mark.usefixtures("probed_once")


def test_the_public_names():
    assert all(callable(getattr(dflash2_mlx, name)) for name in dflash2_mlx.__all__)
    assert dir(dflash2_mlx) == [
        "DFlashError",
        "GenerationResponse",
        "batch_generate",
        "generate",
        "load",
        "load_drafter",
        "make_logits_processors",
        "make_sampler",
        "stream_generate",
    ]


def test_we_take_all_of_mlx_lms_arguments():
    def names(function):
        return [name for name in inspect.signature(function).parameters if name != "kwargs"]

    assert names(stream_generate)[:6] == names(mlx_lm.stream_generate)
    assert {*names(generate_step), *names(speculative_generate_step)} <= {*names(stream_generate)}
    assert names(generate) == names(mlx_lm.generate)
    assert names(make_sampler) == [*names(sample_utils.make_sampler), "seed"]
    assert names(make_logits_processors) == names(sample_utils.make_logits_processors)


@pytest.mark.parametrize("stops", [False, True])
def test_responses_have_mlx_lms_values(target_folder, stops):
    model, tokenizer = mlx_lm.load(str(target_folder))
    reply = tokens_of(plain_reply(model, "héllo", 20, tokenizer))
    if stops:
        tokenizer.eos_token_ids = [reply[10]]
    expected = plain_reply(model, "héllo", 20, tokenizer)
    options = Scripted(model).follow(
        tokenizer.encode("héllo") + reply, lengths=[3, 1], block_size=4
    )
    got = list(stream_generate(model, tokenizer, "héllo", 20, **options))

    for name in ("text", "token", "prompt_tokens", "generation_tokens", "finish_reason"):
        assert [getattr(r, name) for r in got] == [getattr(r, name) for r in expected]
    assert {field.name for field in fields(GenerationResponse)} <= vars(got[-1]).keys()
    assert min(got[-1].prompt_tps, got[-1].generation_tps, got[-1].peak_memory) > 0
    assert [response.cycles for response in got[:7]] == [0, 1, 1, 1, 1, 2, 2]
    assert got[-1].acceptance_length == (len(got) - 1) / got[-1].cycles


def test_prompts_of_every_form_and_a_bare_tokenizer(capsys):
    model, tokenizer = tiny_target(), tiny_tokenizer()._tokenizer
    ids = tokenizer.encode("hello")
    expected = mlx_lm.generate(model, tokenizer, "hello", max_tokens=9)
    options = {"max_tokens": 9, "draft_model": tiny_drafter()}
    for prompt in ("hello", ids, tuple(ids), mx.array(ids), np.array(ids)):
        assert generate(model, tokenizer, prompt, **options) == expected
    assert capsys.readouterr().out == ""
    generate(model, tokenizer, ids, verbose=True, **options)
    assert capsys.readouterr().out.startswith(f"{expected}\n9 tokens at ")


def test_num_draft_tokens_progress_and_stream():
    model, prompt, progress = tiny_target(), list(range(10)), []
    options = {
        "num_draft_tokens": 6,
        "prefill_step_size": 4,
        "prompt_progress_callback": lambda *counts: progress.append(counts),
        "stream": mx.new_thread_local_stream(mx.default_device()),
    }
    scripted = Scripted(model)
    scripted.follow(prompt + tokens_of(plain_reply(model, prompt, 15)), lengths=[99], block_size=7)
    generate(model, tiny_tokenizer(), prompt, max_tokens=15, draft_model=scripted, **options)
    assert scripted.offered == [6, 6]
    assert progress == [(0, 10), (4, 10), (8, 10), (9, 10), (10, 10)]


def test_generating_on_another_thread_than_the_one_that_loaded(target_folder, drafter_folder):
    model, tokenizer, drafter = dflash2_mlx.load(target_folder, drafter_folder)
    options, got = {"sampler": make_sampler(1.0, top_p=0.9, seed=0), "draft_model": drafter}, []
    expected = list(stream_generate(model, tokenizer, "hi", 20, **options))
    thread = threading.Thread(
        target=lambda: got.extend(stream_generate(model, tokenizer, "hi", 20, **options))
    )
    thread.start()
    thread.join()
    assert tokens_of(got) == tokens_of(expected)
    assert mx.allclose(got[-1].logprobs, expected[-1].logprobs, atol=1e-4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"block_size": 0},
            "block_size must be a whole number from 1 to 256, or .auto., not 0",
        ),
        ({"block_size": 257}, "from 1 to 256, or .auto., not 257"),
        ({"block_size": 2.5}, "not 2.5"),
        ({"block_size": 4, "num_draft_tokens": 4}, "means a block of 5, but block_size is 4"),
        ({"block_size": 4, "draft_model": None}, "needs a drafter"),
        ({"draft_model": tiny_target()}, "draft_model must be a DFlash drafter"),
        ({"model": "some/name"}, "model must be what `load`"),
        ({"proposal": "bush"}, "proposal must be"),
        ({"proposal": "tree", "block_size": 65}, "With a tree, block_size must be .* 1 to 64"),
        ({"proposal": "tree", "draft_model": None}, "A tree needs a drafter"),
        ({"logits_processors": lambda _, logits: logits}, "must be a list"),
        ({"prompt_cache": make_prompt_cache(tiny_target("qwen3_5"))}, "list of 4 caches"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"prefill_step_size": 0}, "prefill_step_size"),
        ({"prompt": ""}, "prompt is empty"),
        ({"prompt": "caf\udce9"}, "not UTF-8"),
        ({"prompt": [[1, 2]]}, "flat list of token ids"),
        ({"prompt": [{"role": "user", "content": "hi"}]}, "apply_chat_template"),
        ({"prompt": [1, 260]}, "token id 260, but the model's ids are 0 to 259"),
        ({"logits_processors": make_logits_processors({999: 1})}, "logit_bias has token id 999"),
        ({"sampler": 0.7}, "sampler must be callable"),
        ({"input_embeddings": mx.ones((1, 64))}, "input_embeddings is not supported"),
        ({"prompt_cache": make_prompt_cache(tiny_target()) * 2}, "list of 4 caches"),
        ({"model": tiny_target("qwen3_5"), "max_kv_size": 99}, "qwen3_5 model makes its own cache"),
        ({"model": tiny_target("llama"), "kv_bits": 8}, "kv_bits .* rotating caches"),
        ({"max_kv_size": 99, "kv_bits": 8}, "kv_bits .* rotating caches"),
        ({"kv_bits": 7}, "kv_bits must be"),
        ({"kv_bits": 8}, "kv_group_size 64 does not divide the model's head size, 32"),
    ],
)
def test_bad_options_are_refused_by_name(options, message):
    defaults = {"model": tiny_target(), "prompt": [1], "draft_model": tiny_drafter()}
    with pytest.raises(DFlashError, match=message):
        generate(tokenizer=tiny_tokenizer(), **defaults | options)


@pytest.mark.parametrize(
    "options",
    [{"temp": -1}, {"temp": float("nan")}, {"top_p": 1.5}, {"top_k": 0.5}, {"xtc_threshold": 0.9}],
)
def test_bad_sampler_options_are_refused_by_name(options):
    with pytest.raises(DFlashError, match=next(iter(options))):
        make_sampler(**options)


def test_a_tiny_temperature_is_greedy():
    model, sampler = tiny_target(), make_sampler(1e-300, top_k=1000)
    got = stream_generate(model, tiny_tokenizer(), [1], 12, tiny_drafter(), sampler=sampler)
    assert tokens_of(got) == tokens_of(plain_reply(model, [1], 12))
