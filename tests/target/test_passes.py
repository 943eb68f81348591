import copy

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from mlx_lm.models import cache as caches

from dflash2_mlx import DFlashError, generate
from dflash2_mlx.target.block import Rows
from dflash2_mlx.target.caches import Recurrent
from dflash2_mlx.target.options import CacheOptions
from dflash2_mlx.target.rows import Kept
from dflash2_mlx.target.target import Target
from tests.support.graphs import primitives
from tests.support.scripted import assert_equals_mlx_lm
from tests.support.tiny import random_prompt, tiny_drafter, tiny_target, tiny_tokenizer

from .alone import Alone


def test_features_are_the_outputs_of_the_named_layers_in_order():
    model, tokens = tiny_target("qwen3"), mx.array(random_prompt(6))
    outputs = [model.model.embed_tokens(tokens[None])]
    for layer in model.layers:
        outputs.append(layer(outputs[-1], "causal"))
    expected = mx.concatenate([outputs[3], outputs[1]], axis=-1)[0]
    np.testing.assert_allclose(Alone(model, layer_ids=[2, 0]).read(tokens), expected, atol=1e-5)


def test_keeping_recurrent_rows_reads_no_weight_matrix():
    model = tiny_target("qwen3_5")
    nn.quantize(model, bits=4)
    target = Alone(model)
    verified = target.verify(mx.array(random_prompt(6)))
    assert primitives(verified.logits)["QuantizedMatmul"] > 0
    mx.eval(verified.logits)
    target.keep([0, 1, 2])
    replay = primitives(target.cache.arrays)
    assert replay
    assert not [name for name in replay if "Matmul" in name]


def test_the_callers_model_is_left_as_it_was():
    model = tiny_target("qwen3_5")

    def anatomy():
        return [(n, id(m), type(m).__call__, sorted(vars(m))) for n, m in model.named_modules()]

    before = anatomy()
    generate(model, tiny_tokenizer(), [1, 2, 3], max_tokens=9, draft_model=tiny_drafter())
    assert anatomy() == before


def test_an_unknown_kind_of_cache_gets_a_second_pass(monkeypatch):
    class Unknown(caches.ArraysCache):
        pass

    model = tiny_target("qwen3_5")
    entries = [Unknown(2), Unknown(2), Unknown(2), caches.KVCache()]
    monkeypatch.setattr(type(model), "make_cache", lambda _: copy.deepcopy(entries))
    assert not Alone(model).cache.drops_rows
    assert_equals_mlx_lm(model, random_prompt(9), trees=False)


def test_the_probe_refuses_a_model_that_remembers_refused_rows(monkeypatch):
    real = Recurrent.keep

    def keep_all(kind, caches, given, kept):
        whole = {place: range(kept.forest.rows[place]) for place in kept.by_place}
        real(kind, caches, given, Kept(kept.forest, whole))

    monkeypatch.setattr(Recurrent, "keep", keep_all)
    with pytest.raises(DFlashError, match=r"qwen3_5 model .* refused drafts leave a trace"):
        generate(tiny_target("qwen3_5"), tiny_tokenizer(), [1], draft_model=tiny_drafter())


def test_the_probe_refuses_a_model_whose_blocks_differ_from_its_steps(monkeypatch):
    model = tiny_target("qwen3")
    real = type(model).__call__

    def by_rows(self, tokens, cache):
        return real(self, tokens, cache) * tokens.shape[1]

    monkeypatch.setattr(type(model), "__call__", by_rows)
    with pytest.raises(DFlashError, match="several rows at once give other values"):
        generate(model, tiny_tokenizer(), [1], draft_model=tiny_drafter())


@pytest.mark.parametrize("rows", [1, 3])
def test_a_block_that_stays_open_holds_no_other_sequences_state(probed_once, rows):
    target = Target(tiny_target("qwen3_5", linear_key_head_dim=128, linear_value_head_dim=128))
    caches = [target.new(CacheOptions()) for _ in range(4)]
    for cache in caches:
        target.read(cache, mx.array([1, 2]))
        target.settle(cache)
    one = target.nbytes(caches[0])
    mx.eval(target.verify([Rows(cache, mx.array([3] * rows)) for cache in caches]))
    target.keep(dict.fromkeys(caches[1:], (0,)))
    for cache in caches[1:]:
        target.settle(cache)
        target.free(cache)
    mx.synchronize()
    before = mx.get_active_memory()
    target.free(caches[0])
    assert one < before - mx.get_active_memory() < 3 * one
