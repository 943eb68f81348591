"""Tiny models that two and four ranks can share, in 4 bits too."""

from tests.support.tiny import tiny_target

_WIDE = {
    "num_key_value_heads": 4,
    "linear_num_key_heads": 4,
    "moe_intermediate_size": 128,
    "shared_expert_intermediate_size": 128,
}
_CHANGES = {
    "qwen3_5": {"num_key_value_heads": 2},  # which four ranks copy
    "llama": {"attention_bias": True, "mlp_bias": True},
    "deepseek_v3": {
        "kv_lora_rank": 32,
        "q_lora_rank": 32,
        "qk_rope_head_dim": 32,
        "qk_nope_head_dim": 32,
        "v_head_dim": 32,
        "n_routed_experts": 4,
        "n_shared_experts": 1,
        "num_experts_per_tok": 2,
        "first_k_dense_replace": 1,
    },
    # Its last two layers borrow keys from the two before them.
    "gemma4": {"num_hidden_layers": 6, "layer_types": ["sliding_attention", "full_attention"] * 3},
}


def divisible_target(family, **changes):
    return tiny_target(family, **_WIDE | _CHANGES.get(family, {}) | changes)
