"""Targets with Mamba2 layers. Nemotron is also among the families that other tests go through."""

from collections import Counter
from unittest.mock import DEFAULT, patch

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from mlx_lm.models import nemotron_h
from mlx_lm.models.cache import make_prompt_cache

from dflash2_mlx import stream_generate
from dflash2_mlx.decoding.decoder import Decoder
from dflash2_mlx.kernels.choice import TargetKernels
from dflash2_mlx.kernels.gated_delta import METAL_DELTA
from dflash2_mlx.target import mamba
from dflash2_mlx.target.block import Rows
from dflash2_mlx.target.options import CacheOptions
from dflash2_mlx.target.parts import find_parts
from dflash2_mlx.target.probe import Verdicts
from dflash2_mlx.target.reading import Chunk
from dflash2_mlx.target.size import cache_size, pass_size
from dflash2_mlx.target.target import Target
from tests.engine.running import running
from tests.engine.test_prefix_cache import FIRST, SECOND, SYSTEM, turn
from tests.support.caches import caches_in
from tests.support.graphs import primitives
from tests.support.peaks import measured_peak
from tests.support.real_shapes import as_on_metal, dispatches, trace_from_memory
from tests.support.rounding import in_precision, rounding_by_rows
from tests.support.routes import all_by
from tests.support.scripted import Scripted, assert_equals_mlx_lm, plain_reply, tokens_of
from tests.support.soak import SOAK, sized
from tests.support.tiny import (
    MAMBA,
    random_prompt,
    target_config,
    tiny_drafter,
    tiny_target,
    tiny_tokenizer,
)

from .alone import Alone
from .shapes import BUSHY, path_to
from .test_reading import read
from .test_trees import assert_trees_equal_steps

ALL_RIGHT, PLAIN, PROMPT = Verdicts(None, True, True, True), CacheOptions(), random_prompt(11)
_SIZES = {"mamba_n_heads": 8, "mamba_d_head": 16, "mamba_d_state": 24, "mamba_d_conv": 4}
_MULTIPLIERS = ["embedding_multiplier", "attention_multiplier", "residual_multiplier"]
RELATIVES = {
    "nemotron_h": {
        "hybrid_override_pattern": "-*ME",
        "moe_latent_size": 128,
        "time_step_limit": (0.2, 0.5),
        "conv_kernel": 3,
        "mamba_proj_bias": True,
        "use_conv_bias": False,
    },
    "granitemoehybrid": MAMBA
    | _SIZES
    | dict.fromkeys([*_MULTIPLIERS, "logits_scaling"], 0.5)
    | {"mamba_n_groups": 1, "mamba_conv_bias": True, "layer_types": ["mamba", "attention"] * 2},
    "mamba2": MAMBA
    | {"num_heads": 4, "state_size": 24, "time_step_limit": (0.0, 9.0), "time_step_rank": 8},
}
# Nemotron 3.5 Lightning 30B-A3B.
LIGHTNING = {
    "hybrid_override_pattern": "MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME",
    "vocab_size": 131_072,
    "hidden_size": 2688,
    "num_attention_heads": 32,
    "head_dim": 128,
    "mamba_num_heads": 64,
    "mamba_head_dim": 64,
    "ssm_state_size": 128,
    "n_groups": 8,
    "n_routed_experts": 128,
    "num_experts_per_tok": 6,
    "moe_intermediate_size": 1856,
    "moe_shared_expert_intermediate_size": 3712,
}


@pytest.mark.parametrize("proposal", ["walk", "tree"])
def test_a_cycle_takes_one_pass(probed_once, proposal):
    model = tiny_target("nemotron_h")
    expected = tokens_of(plain_reply(model, PROMPT, 16))
    options = Scripted(model).follow(PROMPT + expected, block_size=5, proposal=proposal)
    stream = stream_generate(model, tiny_tokenizer(), PROMPT, 16, **options)
    got, real = [next(stream)], nemotron_h.Model.__call__
    with patch.object(nemotron_h.Model, "__call__", autospec=True, side_effect=real) as passes:
        got += stream
    assert tokens_of(got) == expected
    assert 1 < got[-1].acceptance_length < 4  # so drafts were kept, and others refused
    assert passes.call_count == got[-1].cycles


@pytest.mark.parametrize("family", RELATIVES)
def test_other_orders_options_and_families(family):
    model = tiny_target(family, **RELATIVES[family])
    assert_trees_equal_steps(model, 0, [(BUSHY, 7), (BUSHY, 5)])
    if SOAK:
        assert_equals_mlx_lm(model, PROMPT)
    nn.quantize(model, bits=4)
    assert_trees_equal_steps(model, 5, [(BUSHY, 7)])
    with rounding_by_rows():
        assert Target(in_precision(model, "bfloat16")).verdicts == ALL_RIGHT


def test_a_mamba2_layer_that_we_do_not_know_still_gets_a_second_pass():
    model = tiny_target("falcon_h1", mamba_d_ssm=128, **_SIZES)
    assert Target(model).verdicts == Verdicts(None)
    assert not Alone(model).cache.drops_rows


def test_in_4_bits(probed_once):
    nn.quantize(model := tiny_target("nemotron_h"), bits=4)
    assert_equals_mlx_lm(model, PROMPT)


def test_with_quantized_kv():
    model = tiny_target("nemotron_h")
    assert_trees_equal_steps(model, 5, [(BUSHY, 7), (BUSHY, 2)], "quantized", atol=2e-2)


def test_its_parts_and_features_are_found():
    model, tokens = tiny_target("nemotron_h"), mx.array(PROMPT)
    parts, outputs = find_parts(model), [model.backbone.embeddings(tokens[None])]
    assert parts.embed is model.backbone.embeddings
    assert parts.final_norm is model.backbone.norm_f
    assert parts.head is model.lm_head
    for layer in model.layers:
        outputs.append(layer(outputs[-1], "causal" if layer.block_type == "*" else None))
    expected = mx.concatenate([outputs[2], outputs[4]], axis=-1)[0]
    np.testing.assert_allclose(Alone(model, layer_ids=[1, 3]).read(tokens), expected, atol=1e-4)
    verified = Alone(model, layer_ids=[1, 3]).verify(tokens)
    np.testing.assert_allclose(verified.features, expected, atol=1e-4)


def test_more_sequences_than_a_forest_holds_share_the_projections():
    nn.quantize(model := tiny_target("nemotron_h"), bits=4)
    target, tokens, parents = Target(model), mx.array([5, 6, 7]), [-1, 0, 0]
    caches = [target.new(PLAIN) for _ in range(9)]
    for length, cache in enumerate(caches, 1):
        read(target, cache, length)
    verified = target.verify([Rows(cache, tokens, parents) for cache in caches], False, ALL_RIGHT)
    alone = Alone(model, 9)
    expected = alone.verify(tokens, parents).logits
    products = [primitives(x)["QuantizedMatmul"] for x in (verified[-1].logits, expected)]
    assert products[0] == products[1]
    np.testing.assert_allclose(verified[-1].logits, expected, atol=1e-4)
    target.keep(dict.fromkeys(caches, (0, 2)))
    alone.keep([0, 2])
    kept = target.prompt_cache(caches[-1])[-1]
    for ours, own in zip(kept.cache, alone.cache.entries[-1].cache, strict=True):
        np.testing.assert_allclose(ours, own, atol=1e-4)


def test_in_bfloat16_the_cache_has_mlx_lms_types():
    target = Alone(in_precision(tiny_target("nemotron_h"), "bfloat16"))
    assert target.verify(mx.array([1, 2, 3])).logits.dtype == mx.bfloat16
    target.keep([0, 1])
    assert [x.dtype for x in target.cache.entries[0].cache] == [mx.bfloat16, mx.float32]


def test_saved_points_in_memory_and_on_disk(probed_once, tmp_path):
    def decoder():
        return Decoder(tiny_target("nemotron_h"), tiny_drafter())

    def assert_goes_on(engine, parts, cached):
        got = turn(*parts, max_tokens=4).on(engine)
        expected = plain_reply(tiny_target("nemotron_h"), got.job.prompt.tokens, 4)
        assert (got.cached, got.tokens) == (cached, tokens_of(expected))

    with running(decoder, disk=(tmp_path, 10**9)) as engine:
        assert_goes_on(engine, [FIRST], 0)
        assert_goes_on(engine, [SECOND], len(SYSTEM))
    with running(decoder, disk=(tmp_path, 10**9)) as engine:
        assert_goes_on(engine, [FIRST, SECOND], len(SYSTEM + FIRST))


def test_a_chunk_of_several_pieces_leaves_mlx_lms_caches_and_no_more():
    model, rows = tiny_target("nemotron_h", hybrid_override_pattern="ME*ME"), mamba.SCAN_ROWS + 40
    model(mx.array([random_prompt(rows)]), cache=(expected := make_prompt_cache(model)))
    mx.eval([entry.state for entry in expected])
    target = Target(model)
    read(target, target.new(PLAIN), 2)
    with measured_peak():
        before = mx.get_active_memory()
        read(target, cache := target.new(PLAIN), rows)
        mx.synchronize()
        assert mx.get_active_memory() - before < 1.1 * target.nbytes(cache)
    for ours, theirs in zip(target.prompt_cache(cache)[-1].cache, expected[-1].cache, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)


@pytest.mark.parametrize(
    ("pattern", "taps", "started"),
    [("MEMEM*E", [], 5), ("MEM*EME", [], 6), ("MEMEM*E", [6], 7)],
)
def test_a_chunk_is_paced_as_far_as_its_layers_are_needed(pattern, taps, started):
    target = Target(tiny_target("nemotron_h", hybrid_override_pattern=pattern), taps)
    with patch.object(mx, "async_eval") as start:
        read(target, target.new(PLAIN), 3)
    assert Counter(call.args[0].shape[-1] for call in start.call_args_list)[64] == started


@pytest.mark.parametrize("rows", sized([32, 768], soak=[32, 256, 768, 2048]))
def test_a_chunk_takes_no_more_than_is_counted(rows):
    model = tiny_target("nemotron_h", hybrid_override_pattern="MEMEM*")
    target, chunk = Target(model, [1, 4]), Chunk(rows, 1)
    target.fill_with_noise(cache := target.new(PLAIN), 2)
    target.reserve(cache, end := 2 + rows)
    with measured_peak() as peak:
        read(target, cache, rows, chunk)
    counted = pass_size(model, PLAIN).chunk_bytes(chunk, end) + cache_size(model, PLAIN).fixed
    assert 0.2 * counted < peak.bytes < counted


def test_the_dispatches_of_a_pass_at_lightnings_shapes():
    """With the keeping of its rows, which must all be moved. Nothing runs."""
    args = nemotron_h.ModelArgs.from_dict(target_config("nemotron_h", **LIGHTNING))
    model = in_precision(nemotron_h.Model(args), "4 bits")
    kernels = TargetKernels(lambda *_: all_by("kernel"), *[lambda _: METAL_DELTA] * 2)
    target = Target(model, [1, 5], kernels)

    def count(sequences, parents):
        handles = [target.new(PLAIN) for _ in range(sequences)]
        for handle in handles:
            target.fill_with_noise(handle, 4000)
        caches = [caches_in(target, handle) for handle in handles]

        def cycle():
            rows = [Rows(handle, mx.array([1] * len(parents)), parents) for handle in handles]
            verified = target.verify(rows, verdicts=ALL_RIGHT)
            target.keep(dict.fromkeys(handles, path_to(len(parents) - 1, parents)))
            return [each.logits for each in verified], [each.arrays for each in caches]

        return dispatches(trace_from_memory(cycle, target))

    with patch.multiple(mx, eval=DEFAULT, async_eval=DEFAULT), as_on_metal():
        plain, one, eight = count(1, [-1]), count(1, BUSHY), count(8, BUSHY)
    print(*(each.total() for each in (plain, one, eight)))
    assert one["CustomKernel"] == eight["CustomKernel"] == 2 * 23 + 2 * 6
    assert one["QuantizedMatmul"] == eight["QuantizedMatmul"] == plain["QuantizedMatmul"]
    assert one.total() <= 1.2 * plain.total()
    assert eight.total() <= 1.5 * one.total()
