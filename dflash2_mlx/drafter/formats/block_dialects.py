"""The dialects of DFlash's and DSpark's configs, each translated to a flat set of z-lab's keys."""

from typing import Any

from ...checks import whole_number
from ...errors import DFlashError
from .keys import Keys, merged, refuse_other_values, section, switch

# Keys that change the computation, with the values at which they do not. Null always passes.
_NOT_IMPLEMENTED: dict[str, tuple[Any, ...]] = {
    "attention_mode": ("gqa", "mha"),
    "draft_ffn_type": ("dense", "mlp"),
    "fc_norm": (False,),
    "has_lm_head": (False,),
    "hidden_act": ("silu", "swish"),
    "mlp_bias": (False,),
    "sliding_window_base": ("moving_query",),
    "target_feature_sources": (),
    "target_streams_per_layer": (1,),
    "use_aux_hidden_state": (True,),
}
_NOT_IMPLEMENTED_PREFIX = "selected_prefix_"
_NOT_IN_DFLASH = {
    "markov_rank": (0,),
    "projector_type": ("dflash", "none"),
    "shift_label": (False,),
}
_NOT_IN_LAGUNA = {"gating": ("per-head",), "num_experts": (0,)}
_NOT_IN_DSPARK: dict[str, tuple[Any, ...]] = {
    "dspark_fixup_head_type": ("markov",),
    "enable_qwen35_gated_q_proj": (False,),
    "log_snr_conditioning": (False,),
    "markov_head_type": ("vanilla",),
    "model_type": ("qwen3",),
    "projector_type": ("dspark",),
}

# Other engines' names for our keys. Ours wins, and then the earlier of theirs.
_SPELLINGS = {
    "add_swa_attention_sink_bias": "attention_sink_bias",
    "causal": "is_causal",
    "dflash_query_causal": "is_causal",
    "dspark_markov_rank": "markov_rank",
    "rope_is_neox_style": "is_neox_style",
}

# Copies of the target's tensors, and the inverse of `d2t`.
_COPIES = ("embed_tokens.", "lm_head.", "verifier_lm_head.", "verifier_norm.", "d2t", "t2d")

# What Meta's config class supplies when the file does not.
_META_DEFAULTS = {
    "block_size": 16,
    "mask_token_id": 201818,
    "rope_theta": 500000.0,
    "sliding_window": 2048,
    "target_layer_ids": [1, 13, 25, 37, 49],
}
# NVIDIA's DFlash config, which `has_embed_tokens` marks, leaves the block to the engine.
_NVIDIA_DEFAULTS = {"block_size": 8}


def is_block_drafter(raw: Keys) -> bool:
    """Whether it claims to be of DFlash or DSpark. Its other keys may be copies of its target's."""
    architectures = str(raw.get("architectures"))
    marks = {"dflash_config", "dspark_config", "speculators_model_type"} & raw.keys()
    return bool(marks) or "DFlash" in architectures or "DSpark" in architectures


def flatten(raw: Keys) -> Keys:
    """A config of any dialect as one flat set of keys.

    Adds `dflash2`, `dspark`, `laguna`, `rotates_whole_head` and `skipped_tensors`.
    """
    architectures = str(raw.get("architectures"))
    backbone = section(raw, "transformer_layer_config")
    keys = merged(backbone, raw, section(raw, "dspark_config"), section(raw, "dflash_config"))
    for theirs, ours in _SPELLINGS.items():
        if theirs in keys:
            keys.setdefault(ours, keys[theirs])
    marks = keys.get("projector_type"), keys.get("speculators_model_type")
    dspark = "DSpark" in architectures or "dspark" in marks
    prefixed = {key: (False,) for key in keys if key.startswith(_NOT_IMPLEMENTED_PREFIX)}
    refuse_other_values(keys, _NOT_IMPLEMENTED | prefixed)
    refuse_other_values(keys | merged(backbone), _NOT_IN_DSPARK if dspark else _NOT_IN_DFLASH)
    if laguna := "DFlashLaguna" in architectures:
        refuse_other_values(keys, _NOT_IN_LAGUNA)
    keys |= {"dflash2": "DFlash2" in architectures, "dspark": dspark, "laguna": laguna}
    # These two trainers copy the target's `partial_rotary_factor`, and then train without it.
    is_deepspec = dspark and not {"dflash_config", "dspark_config"} & raw.keys()
    keys.setdefault("rotates_whole_head", is_deepspec or "speculators_model_type" in raw)
    keys["skipped_tensors"] = ()

    if "speculators_model_type" in raw:
        keys = _from_speculators(keys)
    if dspark:
        return _from_dspark(keys)
    if raw.get("model_type") == "muse_glimmer_assistant" or "MuseGlimmerAssistant" in architectures:
        sliding = {} if "layer_types" in keys else {"use_swa": True}
        return _META_DEFAULTS | keys | sliding | {"is_causal": False}
    if is_block_drafter(raw):
        return _NVIDIA_DEFAULTS | keys if "has_embed_tokens" in keys else keys
    raise DFlashError(
        f"this is not a DFlash drafter, nor DSpark or MTP (architectures: {architectures:.80}). An "
        "ordinary language model cannot draft; `dflash2 models` lists drafters. For one in a "
        "subfolder, name that."
    )


def _from_dspark(keys: Keys) -> Keys:
    # With a "bonus anchor" the block is DFlash's: it counts the anchor, whose row drafts nothing.
    has_bonus = switch(keys, "dspark_bonus_anchor", "speculators_model_type" in keys)
    usual = {"sample_from_anchor": not has_bonus}
    # The confidence head is not needed, as the planner decides how many drafts to verify.
    return usual | keys | {"skipped_tensors": (*_COPIES, "confidence_head.")}


def _from_speculators(keys: Keys) -> Keys:
    kind = keys.get("speculators_model_type")
    if kind not in ("dflash", "dflash2", "dspark"):
        raise DFlashError(
            f"speculators_model_type is {kind!r:.40}; only DFlash and DSpark are supported."
        )
    if keys.get("target_hidden_size", keys.get("hidden_size")) != keys.get("hidden_size"):
        raise DFlashError("a target_hidden_size other than hidden_size is not supported.")
    ids = keys.get("aux_hidden_state_layer_ids")
    if not isinstance(ids, list):
        raise DFlashError("aux_hidden_state_layer_ids must be a list of layer numbers.")
    translated = {
        # Their index 0 is the embedding.
        "target_layer_ids": [whole_number("aux_hidden_state_layer_ids", i) - 1 for i in ids],
        "dflash2": keys["dflash2"] or kind == "dflash2",
        "skipped_tensors": _COPIES,
        "takes_target_scale": False,  # it trains on a plain lookup in the target's table
    }
    if switch(keys, "sliding_window_non_causal"):
        translated["is_causal"] = False
    return keys | translated
