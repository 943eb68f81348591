"""Measuring MLX's memory, and models with the proportions of real ones to measure it on."""

import gc
from contextlib import contextmanager
from types import SimpleNamespace

import mlx.core as mx

from tests.support.tiny import tiny_target

_HEADS = {"num_attention_heads": 6, "num_key_value_heads": 1, "head_dim": 16}
# For a hidden size of 64: Qwen3.8, Gemma 3 and Qwen3-30B-A3B.
_PROPORTIONS = {
    "qwen3_5": _HEADS
    | {"intermediate_size": 224, "linear_num_value_heads": 6, "linear_num_key_heads": 2}
    | {"linear_key_head_dim": 16, "linear_value_head_dim": 16},
    "llama": _HEADS | {"intermediate_size": 256, "sliding_window": 128},
    "qwen3_moe": _HEADS
    | {"num_experts": 16, "num_experts_per_tok": 8, "moe_intermediate_size": 24},
}
PROPORTIONED = list(_PROPORTIONS)


def proportions(family, layers):
    """Changes for `tiny_target`."""
    changes = _PROPORTIONS[family] | {"num_hidden_layers": layers}
    if family == "llama":
        kinds = ["sliding_attention"] * 3 + ["full_attention"]
        changes["layer_types"] = kinds * (layers // 4)
    return changes


def proportioned_target(family, layers):
    return tiny_target(family, **proportions(family, layers))


@contextmanager
def measured_peak():
    """Afterwards, `bytes` is the most that MLX held beyond what it held at the start."""
    gc.collect()
    mx.synchronize()
    peak, before = SimpleNamespace(), mx.get_active_memory()
    mx.reset_peak_memory()
    yield peak
    peak.bytes = mx.get_peak_memory() - before
