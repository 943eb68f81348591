"""The vendors' architectures that bring no new kind of cache, against mlx-lm."""

import mlx.nn as nn
import pytest
from mlx_lm.models import kimi_k25

from tests.decoding.test_batch import TREE, assert_same_tokens, run
from tests.support.scripted import Scripted, assert_equals_mlx_lm, plain_reply, tokens_of
from tests.support.soak import combinations, sized
from tests.support.tiny import random_prompt, randomize, target_config, tiny_target

pytestmark = pytest.mark.usefixtures("probed_once")

EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 64}
ROUTED = EXPERTS | {"n_routed_experts": 4, "routed_scaling_factor": 2.0}
LAGUNA = EXPERTS | {
    "num_experts": 4,
    "shared_expert_intermediate_size": 64,
    "layer_types": ["full_attention"] + ["sliding_attention"] * 3,
    "sliding_window": 12,
    "num_attention_heads_per_layer": [4, 6, 6, 6],
    "rope_parameters": {
        "full_attention": {"partial_rotary_factor": 0.5, "rope_type": "yarn", "factor": 32.0}
    },
}
# Latent attention, which takes another way for a single row.
KIMI = ROUTED | {
    "n_shared_experts": 1,
    "first_k_dense_replace": 1,
    "kv_lora_rank": 64,
    "q_lora_rank": 64,
    "qk_rope_head_dim": 16,
    "qk_nope_head_dim": 64,
    "v_head_dim": 64,
}
# Sinks, and values narrower than keys.
MIMO = ROUTED | {
    "hybrid_layer_pattern": [0, 1, 1, 0],
    "moe_layer_freq": [0, 1, 1, 1],
    "sliding_window_size": 12,
    "add_swa_attention_sink_bias": True,
    "add_full_attention_sink_bias": False,
    "attention_value_scale": 0.7,
    "partial_rotary_factor": 0.5,
    "v_head_dim": 16,
    "swa_head_dim": 32,
    "swa_v_head_dim": 16,
    "swa_num_attention_heads": 4,
    "swa_num_key_value_heads": 4,
    "swa_rope_theta": 1000.0,
    "layernorm_epsilon": 1e-5,
    "n_shared_experts": None,
    "topk_method": "noaux_tc",
    "scoring_func": "sigmoid",
    "norm_topk_prob": True,
    "n_group": 1,
    "topk_group": 1,
}
# As the 31B is: no layer shares its cache, and in full layers the keys are the values.
GEMMA = {
    "num_kv_shared_layers": 0,
    "hidden_size_per_layer_input": 0,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
}
CHANGES = {"laguna": LAGUNA, "mimo_v2_flash": MIMO, "kimi_k25": KIMI, "gemma4": GEMMA}


def target(family, bits):
    if family == "kimi_k25":
        args = kimi_k25.ModelArgs(text_config=target_config("kimi_k2", **KIMI))
        model = randomize(kimi_k25.Model(args))
    else:
        model = tiny_target(family, **CHANGES[family])
    if bits:
        nn.quantize(model, bits=bits)
    return model


@combinations(family=CHANGES, bits=[None, 4])
def test_walks_trees_and_batches(family, bits):
    model, count = target(family, bits), sized(8, soak=40)
    assert_equals_mlx_lm(model, random_prompt(14), block_size=sized(3, soak=5))

    prompts = [random_prompt(length, length) for length in (14, 1, 9)]
    expected = [plain_reply(model, prompt, count) for prompt in prompts]
    scripted = Scripted(model)
    scripted.follow(*(p + tokens_of(reply) for p, reply in zip(prompts, expected, strict=True)))
    settings = [kind | {"max_tokens": count} for kind in (TREE, {"block_size": 4}, TREE)]
    sequences, emitted, _ = run(scripted.decoder, list(zip(prompts, settings, strict=True)))
    for tokens, reply in zip(emitted, expected, strict=True):
        assert_same_tokens(tokens, reply)
    assert scripted.decoder.target.verdicts.packs
    assert max(each.acceptance_length for each in sequences) > 1.3
