"""What the variants of the architecture compute."""

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from mlx_lm.models import qwen3

from dflash2_mlx import DFlashError, load_drafter, make_sampler, stream_generate
from dflash2_mlx.decoding.decoder import Decoder
from dflash2_mlx.decoding.settings import Settings
from dflash2_mlx.generation import start_alone
from dflash2_mlx.target.options import CacheOptions
from tests.support import drafting, layouts
from tests.support.graphs import primitives
from tests.support.scripted import assert_same_reply, plain_reply
from tests.support.soak import combinations
from tests.support.tiny import (
    VOCAB,
    as_dflash1,
    as_laguna,
    save_drafter,
    target_config,
    tiny_drafter,
    tiny_target,
    tiny_tokenizer,
)

pytestmark = pytest.mark.usefixtures("probed_once")

FEATURES = mx.random.normal((9, 192), key=mx.random.key(0))
BLOCK = mx.random.normal((4, 64), key=mx.random.key(1))
HEAD = mx.random.normal((64, VOCAB), key=mx.random.key(2))


def hidden_of(drafter):
    return drafting.hidden_rows(drafter, BLOCK, FEATURES)


def lattice_of(drafter):
    return drafting.lattice_of(drafter, hidden_of(drafter), lambda rows: rows @ HEAD, 7)


def test_dflash1_with_bias_and_yarn_is_qwen3s_layer_over_context_and_block():
    yarn = {"rope_type": "yarn", "factor": 16.0, "original_max_position_embeddings": 64}
    rope = {"rope_parameters": None, "rope_theta": 10000.0, "rope_scaling": yarn}
    drafter = tiny_drafter(**as_dflash1(attention_bias=True, **rope))
    assert "bias" in drafter.layers[0].self_attn.o_proj

    context, block = drafter.hidden_norm(drafter.fc(FEATURES)), BLOCK
    for layer in drafter.layers:
        attention = qwen3.Attention(qwen3.ModelArgs.from_dict(target_config("qwen3", **rope)))
        attention.update(layer.self_attn.parameters(), strict=False)
        for name in ("q_proj", "k_proj", "v_proj", "o_proj"):  # mlx-lm's have no bias
            attention[name] = layer.self_attn[name]
        rows = mx.concatenate([context, layer.input_layernorm(block)])
        block = block + attention(rows[None])[0, len(context) :]
        block = block + layer.mlp(layer.post_attention_layernorm(block))
    np.testing.assert_allclose(hidden_of(drafter), drafter.norm(block)[1:], atol=1e-4)


@pytest.mark.parametrize("changes", [{}, as_dflash1()], ids=["dflash2", "dflash1"])
def test_the_multiplier_then_the_cap_apply_before_the_selectors_scores(changes):
    bare = tiny_drafter(**changes)
    shaped = tiny_drafter(**changes, output_multiplier=0.25, final_logit_softcapping=3.0)
    before, after = lattice_of(bare), lattice_of(shaped)
    logits = mx.take_along_axis(hidden_of(bare) @ HEAD, before.candidates, axis=1)[:, None]
    expected = before.scores - logits + 3 * mx.tanh(logits * 0.25 / 3)
    np.testing.assert_allclose(after.scores, expected, atol=1e-4)


def test_dflash1_proposes_each_rows_best_token_even_when_sampling():
    decoder, blocks = Decoder(tiny_target(), tiny_drafter(**as_dflash1())), []
    sequence = start_alone(decoder, [1], Settings(4, sampler=make_sampler(5.0)), CacheOptions())
    decoder.step([sequence])
    decoder.verify = lambda batch, own: blocks.extend(own) or Decoder.verify(decoder, batch, own)
    decoder.step([sequence])
    assert blocks[0].drafts.tolist() == blocks[0].candidates[:, 0].tolist()
    assert blocks[0].q is None


def test_sample_from_anchor_drafts_from_every_row():
    usual, from_anchor = tiny_drafter(), tiny_drafter(sample_from_anchor=True)
    assert (usual.config.block_size, from_anchor.config.block_size) == (4, 5)
    assert usual.block_ids(7, 3) == from_anchor.block_ids(7, 4) == [7, 3, 3, 3]
    assert hidden_of(from_anchor).shape == (4, 64)
    np.testing.assert_allclose(hidden_of(from_anchor)[1:], hidden_of(usual), atol=1e-6)


def reduced(folder, ids):
    config, tensors = layouts.read(save_drafter(folder, **as_dflash1()))
    tensors |= {
        "lm_head.weight": HEAD.T[ids % VOCAB],
        "d2t": (ids - mx.arange(len(ids))).astype(mx.int64),
        "t2d": mx.zeros(VOCAB, mx.bool_),
        "embed_tokens.weight": HEAD.T,
    }
    return layouts.write(folder, layouts.speculators(config, draft_vocab_size=len(ids)), tensors)


def test_a_reduced_vocabulary_proposes_target_ids(tmp_path):
    ids = mx.arange(5, VOCAB, 7)
    drafter = load_drafter(reduced(tmp_path / "reduced", ids), bits=None)
    best = ids[mx.argsort(-(hidden_of(drafter) @ HEAD)[:, ids], axis=1)[:, :16]]
    assert lattice_of(drafter).candidates.tolist() == best.tolist()
    with pytest.raises(DFlashError, match="d2t maps to ids outside"):
        load_drafter(reduced(tmp_path / "wrong", ids + 9))


@combinations(sampler=[None, make_sampler(2.0, top_k=1)], block_size=[2, 6, "auto"])
def test_every_variant_generates_the_targets_text(tmp_path, sampler, block_size):
    model = tiny_target("gpt_oss")
    expected = plain_reply(model, [1, 2], 12)
    for drafter in (
        tiny_drafter(bits=4, **as_dflash1(attention_bias=True, is_causal=None)),
        tiny_drafter(sample_from_anchor=True),
        tiny_drafter(bits=4, **as_laguna(attention_sink_bias=True, has_mask_embedding=True)),
        load_drafter(reduced(tmp_path / "reduced", mx.arange(0, VOCAB, 2)), bits=4),
    ):
        options = {"sampler": sampler, "block_size": block_size}
        got = stream_generate(model, tiny_tokenizer(), [1, 2], 12, drafter, **options)
        assert_same_reply(list(got), expected)


def test_the_forward_is_a_pure_function_of_the_parameters(monkeypatch):
    drafter = tiny_drafter()
    drafter.fuse()
    fused = hidden_of(drafter)
    monkeypatch.delattr(mx, "async_eval")

    def loss():
        return (hidden_of(drafter) * BLOCK[1:]).sum()

    value, gradients = nn.value_and_grad(drafter, loss)()
    np.testing.assert_allclose(value, (fused * BLOCK[1:]).sum(), rtol=1e-4)
    for name in ("gate_proj", "up_proj", "down_proj"):
        assert mx.abs(gradients["layers"][0]["mlp"][name]["weight"]).max() > 0

    drafter.fuse()
    mlp, x = drafter.layers[0].mlp, BLOCK[:1]
    assert primitives(mlp(x))["Matmul"] == 2
    mlp.up_proj.weight = mx.zeros_like(mlp.up_proj.weight)
    assert not mlp(x).any()
