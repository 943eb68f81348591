"""One layer's exact attention, through each kind of cache: a row's bits go by its path alone."""

from contextlib import nullcontext

import mlx.core as mx
import numpy as np
import pytest
from mlx_lm.models.base import scaled_dot_product_attention
from mlx_lm.models.cache import KVCache, QuantizedKVCache, RotatingKVCache

from dflash2_mlx import stream_generate
from dflash2_mlx.kernels import choice
from dflash2_mlx.kernels.attention_routes import choose_attention
from dflash2_mlx.kernels.examples import binary_tree
from dflash2_mlx.kernels.forest import Forest, chain_of, paths_of
from dflash2_mlx.kernels.sight import Sight
from dflash2_mlx.target.attention import AttentionLayers, SequenceKV
from dflash2_mlx.target.options import CacheOptions
from dflash2_mlx.target.rows import PassPart, Tree
from dflash2_mlx.target.target import Target
from tests.metal_on_cpu import kernels_on_cpu
from tests.support.rounding import in_precision, rounding_by_rows
from tests.support.routes import by_the_kernel
from tests.support.scripted import Scripted, tokens_of
from tests.support.soak import sized
from tests.support.tiny import random_prompt, tiny_target, tiny_tokenizer

HEADS, KV_HEADS, WIDTH = 4, 2, 32
CACHES = {
    "plain": KVCache,
    "quantized": lambda: QuantizedKVCache(32, 8),
    "rotating": lambda: RotatingKVCache(5),
    "pinned": lambda: RotatingKVCache(7, keep=4),
}


def normal(seed, heads, rows, dtype):
    return mx.random.normal((1, heads, rows, WIDTH), key=mx.random.key(seed)).astype(dtype)


def exact_pass(cache, q, k, v, parents, window, sinks, borrows):
    tree = None if parents == chain_of(len(parents)) else Tree(parents)
    part = PassPart(Sight(Forest([parents]), [cache.offset]), 0, tree, 0, False, exact=True)
    given = SequenceKV(cache, part)
    mask = given.make_mask(len(parents), window_size=window)
    fetched = given.update_and_fetch(k, v)
    attend = AttentionLayers(choose_attention, exact=True).attend
    return attend(q, *fetched, None if borrows else given, 0.3, mask, sinks)


@pytest.mark.parametrize("dtype", [mx.bfloat16, mx.float32], ids=str)
@pytest.mark.parametrize(
    ("kind", "context", "window", "has_sinks", "borrows"),
    [
        ("plain", 254, None, False, False),
        ("plain", 254, None, True, True),
        ("plain", 3, 5, True, False),
        ("quantized", 254, None, False, False),
        ("rotating", 3, 5, False, True),
        ("rotating", 20, 3, True, False),
        ("pinned", 5, None, False, False),
    ],
)
def test_a_row_has_the_bits_of_its_plain_step(kind, context, window, has_sinks, borrows, dtype):
    parents = [*binary_tree(6), 5, 6, 7]
    rows = [normal(seed, n, len(parents), dtype) for seed, n in enumerate([HEADS, *[KV_HEADS] * 2])]
    sinks = mx.arange(HEADS).astype(dtype) if has_sinks else None
    options = window, sinks, borrows

    def filled():
        cache = CACHES[kind]()
        cache.update_and_fetch(*(normal(seed, KV_HEADS, context, dtype) for seed in (3, 4)))
        return cache

    def by_mlx_lm(cache, q, k, v):
        mask = cache.make_mask(1, window_size=window, return_array=False)
        return scaled_dot_product_attention(
            q, *cache.update_and_fetch(k, v), cache, 0.3, mask, sinks
        )

    with rounding_by_rows() if dtype == mx.bfloat16 else nullcontext():
        tree = exact_pass(filled(), *rows, parents, *options)
        for path in (paths_of(parents)[leaf] for leaf in (3, 4, 8)):
            along = [x[:, :, path] for x in rows]
            chain = exact_pass(filled(), *along, chain_of(len(path)), *options)
            steps = [[x[:, :, row : row + 1] for x in rows] for row in path]
            ours, theirs = filled(), filled()
            plain = mx.concatenate([exact_pass(ours, *step, [-1], *options) for step in steps], 2)
            assert mx.array_equal(tree[:, :, path], plain) and mx.array_equal(chain, plain)
            if dtype == mx.float32:
                expected = mx.concatenate([by_mlx_lm(theirs, *step) for step in steps], 2)
                np.testing.assert_allclose(plain, expected, atol=1e-4)


@pytest.mark.parametrize("by_kernel", sized([False], soak=[False, True]))
def test_a_reply_is_quantized_at_the_same_token_whatever_its_blocks(monkeypatch, by_kernel):
    model, prompt = in_precision(tiny_target(head_dim=64), "bfloat16"), random_prompt(60)
    caching = {"kv_bits": 8, "quantized_kv_start": 66}
    if by_kernel:
        monkeypatch.setattr(choice, "choose_attention", by_the_kernel)

    def reply(**options):
        return list(stream_generate(model, tiny_tokenizer(), prompt, 12, exact=True, **options))

    def bits(responses):
        return [each.logprobs.tolist() for each in responses]

    with rounding_by_rows(), kernels_on_cpu() if by_kernel else nullcontext():
        plain, scripted = reply(block_size=1, **caching), Scripted(model)
        for block in ({"block_size": 4}, {"block_size": 8, "proposal": "tree"}):
            got = reply(
                **scripted.follow(prompt + tokens_of(plain), lengths=[9], **block, **caching)
            )
            assert bits(got) == bits(plain)
            assert got[-1].acceptance_length > 1.3
        assert bits(reply(block_size=1, kv_bits=8, quantized_kv_start=67)) != bits(plain)


def test_a_model_with_attention_of_its_own_is_told_apart():
    target = Target(tiny_target("gemma2", num_hidden_layers=1))
    assert "attention is code of its own" in target.exact_fault(CacheOptions())
