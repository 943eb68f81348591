"""An MTP head's configuration. It is its target's, whether the head is stored beside it or not."""

import copy
from typing import Any

from mlx_lm.models import qwen3_5

from ...checks import MAX_BLOCK_SIZE, flag, number
from ...errors import DFlashError
from ..config import MtpConfig
from .keys import Keys, merged, refuse_other_values, section, size

# The `model_type` of a head in a repository of its own.
SIDECAR_TYPE = "qwen3_5_mtp"
# Where an MTPLX pack says how its head is wired.
CONTRACT_KEY = "mtplx_mtp_contract"

_IMPLEMENTED: dict[str, tuple[Any, ...]] = {
    "attn_output_gate": (True,),
    "base_hidden_variant": ("post_norm", "pre_norm"),
    "concat_order": ("embedding_hidden",),
    "hidden_act": ("silu", "swish"),
    "hidden_variant": ("post_norm",),
    "mtp_num_hidden_layers": (1,),
    "mtp_use_dedicated_embeddings": (False,),
}
_USUAL_BLOCK_SIZE = 3


def describes_head(raw: Keys) -> bool:
    """Whether it is of a head, or of a model that was trained with one."""
    model_type, text = str(raw.get("model_type")), raw.get("text_config")
    has_layers = (text if isinstance(text, dict) else raw).get("mtp_num_hidden_layers")
    is_claimed = bool(has_layers) or "mlx_lm_extra_tensors" in raw
    return model_type == SIDECAR_TYPE or (model_type.startswith("qwen3_5") and is_claimed)


def as_sidecar(raw: Keys) -> Keys:
    """From a model's config, the one that its head would have in a repository of its own."""
    kept = {key: raw[key] for key in (CONTRACT_KEY, "quantization_config") if key in raw}
    return kept | {"model_type": SIDECAR_TYPE, "text_config": raw.get("text_config") or raw}


def parse_head(raw: Keys) -> MtpConfig:
    keys = merged(
        {"block_size": _USUAL_BLOCK_SIZE},
        raw,
        section(raw, "text_config"),
        section(raw, CONTRACT_KEY),
    )
    refuse_other_values(keys, _IMPLEMENTED)
    shared: Keys = {
        key: size(keys, key) for key in ("hidden_size", "num_key_value_heads", "vocab_size")
    }
    heads = size(keys, "num_attention_heads", high=1024)
    shared["head_dim"] = size({"head_dim": shared["hidden_size"] // heads} | keys, "head_dim")
    if heads % shared["num_key_value_heads"]:
        raise DFlashError(f"num_key_value_heads must divide num_attention_heads ({heads}).")
    layer = qwen3_5.TextModelArgs(
        **shared,
        **_mlp(keys),
        **_positions(keys, shared["head_dim"]),
        num_attention_heads=heads,
        attention_bias=flag("attention_bias", keys.get("attention_bias", False)),
        rms_norm_eps=number("rms_norm_eps", keys.get("rms_norm_eps"), 1e-30, 1),
        full_attention_interval=1,  # so that layer 0 is not a recurrent one
    )
    try:
        qwen3_5.DecoderLayer(layer, layer_idx=0)
    except Exception as error:  # mlx-lm's kinds of RoPE raise whatever a bad value causes
        raise DFlashError(f"mlx-lm refuses rope_parameters ({error!r:.100}).") from None
    return MtpConfig(
        layer,
        reads_normed=keys.get("base_hidden_variant") != "pre_norm",
        block_size=size(keys, "block_size", high=MAX_BLOCK_SIZE),
        num_target_layers=size(keys, "num_hidden_layers"),
        **shared,
    )


def _mlp(keys: Keys) -> Keys:
    if not keys.get("num_experts"):
        return {"intermediate_size": size(keys, "intermediate_size")}
    experts = size(keys, "num_experts", high=4096)
    return {
        "num_experts": experts,
        "num_experts_per_tok": size(keys, "num_experts_per_tok", high=experts),
        "moe_intermediate_size": size(keys, "moe_intermediate_size"),
        "shared_expert_intermediate_size": size(keys, "shared_expert_intermediate_size"),
        "norm_topk_prob": flag("norm_topk_prob", keys.get("norm_topk_prob", True)),
    }


def _positions(keys: Keys, head_dim: int) -> Keys:
    """What the config says of positions. For the rest mlx-lm has defaults, as for the target."""
    stated: Keys = {}
    if "max_position_embeddings" in keys:
        stated["max_position_embeddings"] = size(keys, "max_position_embeddings", high=2**31)
    if rope := copy.deepcopy(section(keys, "rope_parameters")):  # mlx-lm changes it
        number("rope_theta", rope.get("rope_theta", 2), 2)
        share = number("partial_rotary_factor", rope.get("partial_rotary_factor", 0.25), 0, 1)
        if (rotated := int(head_dim * share)) % 2 or not rotated:
            raise DFlashError(f"partial_rotary_factor rotates {rotated} channels, not whole pairs.")
        stated["rope_parameters"] = rope
    return stated
