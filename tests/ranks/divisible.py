"""Tiny models that two and four ranks can share, in 4 bits too."""

from types import SimpleNamespace
from unittest.mock import patch

import mlx.core as mx

from dflash2_mlx.ranks import division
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
    "minimax": {"num_local_experts": 4, "num_experts_per_tok": 2, "rotary_dim": 16}
    | {"shared_intermediate_size": 64},
    # Its last two layers borrow keys from the two before them.
    "gemma4": {"num_hidden_layers": 6, "layer_types": ["sliding_attention", "full_attention"] * 3},
}


def divisible_target(family, **changes):
    return tiny_target(family, **_WIDE | _CHANGES.get(family, {}) | changes)


class MarkedCollectives:
    """For one rank with no others. Each collective is a primitive that no model has."""

    def __init__(self, group):
        self.rank, self.size = group.rank(), group.size()

    def sum(self, x):
        return mx.arctanh(x)

    def receive(self, shape, dtype, rank):
        return mx.arctanh(mx.zeros(shape, dtype))

    def gathered(self, value):
        return [value] * self.size


def lone_division(rank, size, pipeline=False):
    return division.Division(SimpleNamespace(rank=lambda: rank, size=lambda: size), pipeline)


def lone_share(model, rank, size, pipeline=False):
    with patch.object(division, "Collectives", MarkedCollectives):
        return lone_division(rank, size, pipeline).share(model, 10**11)
