"""Random models of real architectures, small enough to run by the thousand."""

import copy
import json
import tempfile
from functools import cache
from importlib import import_module
from pathlib import Path

import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten, tree_map_with_path
from mlx_lm.tokenizer_utils import TokenizerWrapper
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from dflash2_mlx import load_drafter
from dflash2_mlx.drafter.formats.checkpoint import empty_network
from tests.support import CHECKPOINTS, read_config

VOCAB = 260  # the bytes, and four markers
_SHARED = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "rms_norm_eps": 1e-6,
    "vocab_size": VOCAB,
    "max_position_embeddings": 8192,
}
_TARGET = _SHARED | {"num_hidden_layers": 4, "rope_theta": 10000.0, "tie_word_embeddings": False}
_GATED_DELTA = {
    "linear_num_value_heads": 4,
    "linear_num_key_heads": 2,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "linear_conv_kernel_dim": 4,
    "full_attention_interval": 4,
}
_SLIDING = {"layer_types": ["sliding_attention", "full_attention"] * 2, "sliding_window": 12}
_EXPERTS = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
    "shared_expert_intermediate_size": 64,
    "decoder_sparse_step": 1,
    "mlp_only_layers": [],
    "norm_topk_prob": True,
}
MAMBA = {
    "ssm_state_size": 24,
    "conv_kernel": 4,
    "n_groups": 2,
    "layer_norm_epsilon": 1e-5,
    "use_conv_bias": True,
} | dict.fromkeys(["attention_bias", "mamba_proj_bias", "mlp_bias", "use_bias"], False)
FAMILIES = {
    "qwen3": {},
    "qwen3_5": _GATED_DELTA,
    "llama": _SLIDING | {"tie_word_embeddings": True},
    "qwen3_moe": _EXPERTS,
    "qwen3_next": _GATED_DELTA | _EXPERTS | {"partial_rotary_factor": 0.25},
    "qwen3_5_moe": _GATED_DELTA | _EXPERTS,
    "muse_glimmer": _SLIDING,
    "gpt_oss": _SLIDING | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "gemma4": _SLIDING
    | {
        "num_kv_shared_layers": 2,
        "global_head_dim": 64,
        "hidden_size_per_layer_input": 64,
        "vocab_size_per_layer_input": VOCAB,
    },
    "nemotron_h": MAMBA
    | {
        # Mamba2, experts, attention, Mamba2. So the cache's entry 1 is layer 2's.
        "hybrid_override_pattern": "ME*M",
        "mamba_num_heads": 8,
        "mamba_head_dim": 16,
        "n_routed_experts": 4,
        "num_experts_per_tok": 2,
        "n_shared_experts": 1,
        "n_group": 1,
        "topk_group": 1,
        "moe_intermediate_size": 64,
        "moe_shared_expert_intermediate_size": 64,
        "norm_topk_prob": True,
        "routed_scaling_factor": 2.5,
    },
}
# One for each kind of cache.
CACHE_KINDS = ["qwen3", "qwen3_5", "llama"]
OTHER_KINDS = ["mtp", "dspark"]
DRAFTER = _SHARED | {
    "architectures": ["DFlash2DraftModel"],
    "num_hidden_layers": 2,
    "num_target_layers": 4,
    "layer_types": ["sliding_attention"] * 2,
    "sliding_window": 16,
    "is_causal": False,
    "rope_parameters": {"rope_theta": 10000.0, "rope_type": "default"},
    "dflash_config": {
        "block_size": 4,
        "conv_group_size": 16,
        "conv_kernel_size": 2,
        "mask_token_id": 3,
        "selector_rank": 64,
        "selector_top_k": 16,
        "target_layer_ids": [0, 2, 3],
    },
}


def randomize(module, seed=0):
    """Activations near 1 everywhere, so that every part moves the logits."""
    random = np.random.default_rng(seed)

    def fresh(path, array):
        if not mx.issubdtype(array.dtype, mx.floating):
            return array
        values = random.standard_normal(array.shape, np.float32)
        if path.endswith(("A_log", "dt_bias")):
            return mx.array(values * 0.3 - 1)  # a slow decay: refused rows would be remembered
        if array.ndim == 1:
            return mx.array(1 + 0.2 * values)
        if path.endswith(("conv1d.weight", "base_kernel")):
            return mx.array(values * 0.5)
        return mx.array(values * array.shape[-1] ** -0.5)

    module.update(tree_map_with_path(fresh, module.parameters()))
    module.eval()
    return module


def target_config(family, **changes):
    config = copy.deepcopy(_TARGET | {"model_type": family} | FAMILIES.get(family, {}) | changes)
    if family == "gemma4":
        return {"model_type": family, "vocab_size": VOCAB, "text_config": config}
    return config


def tiny_target(family="qwen3", **changes):
    code = import_module(f"mlx_lm.models.{family}")
    return randomize(code.Model(code.ModelArgs.from_dict(target_config(family, **changes))))


def save_target(folder, family="qwen3", **changes):
    _save(folder, target_config(family, **changes), tiny_target(family, **changes))
    _byte_tokenizer().save_pretrained(folder)
    return folder


def save_drafter(folder, **changes):
    """A change goes where its key is: in `dflash_config`, or else at the top."""
    inner = {key: changes.pop(key) for key in DRAFTER["dflash_config"] if key in changes}
    config = DRAFTER | {"dflash_config": DRAFTER["dflash_config"] | inner} | changes
    return _save_drafting(folder, config)


def save_head(folder, family="qwen3_5", **changes):
    """An MTP head in a repository of its own, for the target of that family and those changes."""
    text_config = target_config(family, mtp_num_hidden_layers=1, **changes)
    return _save_drafting(folder, {"model_type": "qwen3_5_mtp", "text_config": text_config})


def _save_drafting(folder, config):
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config))
    _save(folder, config, randomize(empty_network(read_config(folder / "config.json")), seed=1))
    return folder


def as_dflash1(**changes):
    """Changes for `save_drafter`."""
    absent = dict.fromkeys(
        ["conv_group_size", "conv_kernel_size", "selector_rank", "selector_top_k"]
    )
    return absent | {"architectures": ["DFlashDraftModel"]} | changes


def as_dspark(**changes):
    """Changes for `save_drafter`."""
    return as_dflash1(architectures=["DSparkDraftModel"], markov_rank=64) | changes


def as_laguna(**changes):
    """Changes for `save_drafter`."""
    return as_dflash1(architectures=["DFlashLagunaForCausalLM"], is_causal=True) | changes


def as_mimo(**changes):
    """Changes for `save_drafter`."""
    window = {"layer_types": None, "is_causal": None, "use_swa": True}
    attention = {"attention_sink_bias": True, "attention_value_scale": 0.612}
    return (
        as_dflash1(**window, **attention, partial_rotary_factor=0.5, has_mask_embedding=True)
        | changes
    )


def tiny_head(family="qwen3_5", bits=None, **changes):
    with tempfile.TemporaryDirectory() as folder:
        return load_drafter(save_head(Path(folder, "head"), family, **changes), bits)


def tiny_of_kind(kind, **sizes):
    """A drafter of a kind other than DFlash, for `tiny_target("qwen3_5", **sizes)`."""
    if kind == "mtp":
        return tiny_head(**sizes)
    layers, vocab = sizes.get("num_hidden_layers", 4), sizes.get("vocab_size", VOCAB)
    taps = {"num_target_layers": layers, "target_layer_ids": [0, layers - 1]}
    return tiny_drafter(**as_dspark(vocab_size=vocab, **taps))


def tiny_drafter(bits=None, **changes):
    with tempfile.TemporaryDirectory() as folder:
        return load_drafter(save_drafter(Path(folder, "drafter"), **changes), bits)


def shallow_pair(family, **sizes):
    """A target of two layers, one of each of its kinds, and a drafter of one. For long texts."""
    target = tiny_target(family, num_hidden_layers=2, full_attention_interval=2, **sizes)
    taps = {"num_target_layers": 2, "target_layer_ids": [0, 1]}
    layers = {"num_hidden_layers": 1, "layer_types": ["sliding_attention"]}
    return target, tiny_drafter(**taps, **layers, **sizes)


def tiny_tokenizer(end_tokens=()):
    """Stops at `end_tokens` alone, so that a random model runs as long as a test wants."""
    tokenizer = TokenizerWrapper(_byte_tokenizer())
    tokenizer.eos_token_ids = end_tokens
    return tokenizer


def random_prompt(length, seed=0):
    return np.random.default_rng(seed).integers(256, size=length).tolist()


def _save(folder, config, module):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    mx.save_safetensors(str(folder / "model.safetensors"), dict(tree_flatten(module.parameters())))


@cache
def _byte_tokenizer():
    """One token for each byte, with Qwen3.8's markers and its real chat template."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({char: index for index, char in enumerate(alphabet)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.add_tokens(["<|im_start|>", "<|im_end|>", "<think>", "</think>"])
    template = CHECKPOINTS / "mlx-community--Qwen3.8-27B-4bit" / "chat_template.jinja"
    return PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="<|im_end|>", chat_template=template.read_text("utf-8")
    )
