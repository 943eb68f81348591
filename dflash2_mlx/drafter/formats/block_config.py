"""A DFlash or DSpark drafter's config, in whatever dialect, settled into a `DrafterConfig`."""

import math
from typing import Any

from ...checks import MAX_BLOCK_SIZE, flag, number, whole_number
from ...errors import DFlashError
from ..config import DrafterConfig, Rope
from .keys import MAX_SIZE, Keys, refuse_other_values, size, switch

_MAX_LAYERS = 256
_DFLASH2_KEYS = ("conv_kernel_size", "conv_group_size", "selector_rank", "selector_top_k")
_USUAL_CANDIDATES = 16  # where no selector names a number
# DSpark drafters with full attention fade in long contexts, unless they see only this much.
_DSPARK_WINDOW = 4096


def parse_block_drafter(keys: Keys) -> DrafterConfig:
    listed_as_sliding = _listed_as_sliding(keys)
    windows = _windows(keys, listed_as_sliding)
    from_anchor = switch(keys, "sample_from_anchor")
    return DrafterConfig(
        **_widths(keys),
        **_vocabulary_and_selector(keys),
        norms_taps=keys["laguna"],
        norms_context=keys["laguna"],
        gates_heads=keys["laguna"],
        attention_bias=switch(keys, "attention_bias"),
        attention_sinks=switch(keys, "attention_sink_bias"),
        attention_value_scale=number(
            "attention_value_scale", keys.get("attention_value_scale", 1), 1e-9
        ),
        rms_norm_eps=number("rms_norm_eps", keys.get("rms_norm_eps"), 1e-30, 1),
        windows=tuple(w or _DSPARK_WINDOW for w in windows) if keys["dspark"] else windows,
        # A layer that slides only by `use_swa` is not causal.
        causal=tuple(switch(keys, "is_causal", listed) for listed in listed_as_sliding),
        block_size=size(keys, "block_size", high=MAX_BLOCK_SIZE - from_anchor) + from_anchor,
        sample_from_anchor=from_anchor,
        target_layer_ids=_layer_ids(keys),
        num_target_layers=size(keys, "num_target_layers") if "num_target_layers" in keys else None,
        skipped_tensors=keys["skipped_tensors"],
        has_embed_tokens=switch(keys, "has_embed_tokens"),
        has_mask_embedding=switch(keys, "has_mask_embedding"),
        takes_target_scale=switch(keys, "takes_target_scale", True),
        input_embedding_scale=number("input_embedding_scale", keys.get("input_embedding_scale", 1)),
        output_multiplier=number("output_multiplier", keys.get("output_multiplier", 1), 1e-9),
        final_logit_softcapping=number(
            "final_logit_softcapping", keys.get("final_logit_softcapping", 0)
        ),
    )


def _widths(keys: Keys) -> dict[str, Any]:
    hidden, heads = size(keys, "hidden_size"), size(keys, "num_attention_heads", high=1024)
    keys = {"head_dim": hidden // heads, "num_key_value_heads": heads} | keys
    head_dim, key_heads = size(keys, "head_dim", high=4096), size(keys, "num_key_value_heads")
    if heads % key_heads or head_dim % 2:
        raise DFlashError(
            f"num_key_value_heads ({key_heads}) must divide num_attention_heads ({heads}), "
            f"and head_dim ({head_dim}) must be even."
        )
    refuse_other_values(keys, {"v_head_dim": (head_dim,)})
    return {
        "hidden_size": hidden,
        "intermediate_size": size(keys, "intermediate_size"),
        "num_attention_heads": heads,
        "num_key_value_heads": key_heads,
        "head_dim": head_dim,
        "rope": parse_rope(keys, head_dim),
    }


def _vocabulary_and_selector(keys: Keys) -> dict[str, Any]:
    dflash2 = keys["dflash2"] or any(keys.get(key) for key in _DFLASH2_KEYS)
    has_tables = dflash2 or keys["dspark"] or keys.get("has_embed_tokens")
    stated = has_tables or "vocab_size" in keys or "draft_vocab_size" in keys
    vocab = size(keys, "vocab_size") if stated else MAX_SIZE
    drafted = size({"draft_vocab_size": vocab} | keys, "draft_vocab_size", high=vocab)
    values = {
        "vocab_size": vocab if stated else None,
        "draft_vocab_size": drafted if drafted < vocab else None,
        "mask_token_id": size(keys, "mask_token_id", 0, vocab - 1),
        "selector_top_k": min(drafted, _USUAL_CANDIDATES),
    }
    if keys["dspark"]:
        if dflash2:
            raise DFlashError("DSpark with DFlash 2's convolution or selector is not implemented.")
        return values | {"markov_rank": size(keys, "markov_rank")}
    if not dflash2:
        return values
    group = size(keys, "conv_group_size")
    if size(keys, "hidden_size") % group:
        raise DFlashError(f"conv_group_size ({group}) must divide hidden_size.")
    return values | {
        "conv_kernel_size": size(keys, "conv_kernel_size", high=16),
        "conv_group_size": group,
        "selector_rank": size(keys, "selector_rank"),
        "selector_top_k": size(keys, "selector_top_k", high=min(drafted, 256)),
    }


def _listed_as_sliding(keys: Keys) -> list[bool]:
    layers = size(keys, "num_hidden_layers", high=_MAX_LAYERS)
    known = ("full_attention", "sliding_attention")
    kinds = keys.get("layer_types", [known[0]] * layers)
    if not isinstance(kinds, list) or len(kinds) != layers or any(k not in known for k in kinds):
        raise DFlashError(f"layer_types must list one of {known} for each of {layers} layers.")
    return [kind == "sliding_attention" for kind in kinds]


def _windows(keys: Keys, sliding: list[bool]) -> tuple[int | None, ...]:
    if switch(keys, "use_swa") and not any(sliding):
        sliding = [True] * len(sliding)
    key = "swa_window_size" if "swa_window_size" in keys else "sliding_window"
    windows = tuple(size(keys, key, 2, 2**30) if slides else None for slides in sliding)
    refuse_other_values(keys, {"sliding_windows": (list(windows),)})  # Laguna repeats them
    return windows


def _layer_ids(keys: Keys) -> tuple[int, ...]:
    ids = keys.get("target_layer_ids")
    if not isinstance(ids, list) or not 0 < len(ids) <= _MAX_LAYERS:
        raise DFlashError(f"target_layer_ids must list 1 to {_MAX_LAYERS} layer numbers.")
    return tuple(whole_number("target_layer_ids", index, 0, MAX_SIZE) for index in ids)


def parse_rope(keys: dict[str, Any], head_dim: int) -> Rope:
    """Reads `rope_parameters`, or `rope_theta` with `rope_scaling`."""
    block: dict[str, Any] = {}
    for name in ("rope_scaling", "rope_parameters"):
        if not isinstance(keys.get(name, {}), dict):
            raise DFlashError(f"{name} must be a JSON object.")
        block |= {key: value for key, value in keys.get(name, {}).items() if value is not None}
    theta = number("rope_theta", block.get("rope_theta", keys.get("rope_theta")), 2)
    dims = head_dim if switch(keys, "rotates_whole_head") else _rotated(keys | block, head_dim)
    interleaved = not switch(keys, "is_neox_style", True)
    kind = block.get("rope_type", block.get("type", "default"))
    if kind == "default":
        return Rope(dims, theta, interleaved=interleaved)
    if kind not in ("yarn", "linear", "llama3"):
        raise DFlashError(f"rope_type is {kind!r:.40}; default, yarn, linear and llama3 work.")

    def positive(key: str, default: float | None = None) -> float:
        return number(key, block.get(key, default), 1e-6, 1e12)

    factor = positive("factor")
    length = positive("original_max_position_embeddings", keys.get("max_position_embeddings", 4096))
    if kind == "llama3":
        fast, slow = positive("high_freq_factor", 4), positive("low_freq_factor", 1)
    else:
        fast, slow = positive("beta_fast", 32), positive("beta_slow", 1)
    if fast <= slow:
        raise DFlashError(f"RoPE's fast bound, {fast}, must be above its slow bound, {slow}.")

    def gain(key: str, default: float) -> float:
        return 1 + 0.1 * number(key, block.get(key, default), 0, 100) * math.log(max(factor, 1))

    scale = gain("mscale", 1) / gain("mscale_all_dim", 0) if kind == "yarn" else 1.0
    truncate = flag("truncate", block.get("truncate", True))
    scale = positive("attention_factor", scale)
    return Rope(dims, theta, kind, factor, length, fast, slow, truncate, scale, interleaved)


def _rotated(keys: Keys, head_dim: int) -> int:
    share = number("partial_rotary_factor", keys.get("partial_rotary_factor", 1), 0, 1)
    if (dims := round(head_dim * share)) == 0 or dims % 2:
        raise DFlashError(
            f"partial_rotary_factor ({share}) must leave an even number of a head's {head_dim} "
            "channels to rotate, and at least two."
        )
    return dims
