"""The dialects of a drafter's `config.json`, each translated to one flat set of z-lab's keys."""

from typing import Any

from ..checks import flag, whole_number
from ..errors import DFlashError

Keys = dict[str, Any]

# Raised only for a change that older releases would misread; see docs/quantize.md.
FORMAT_KEY, FORMAT_VERSION = "dflash2_mlx_format", 1

# Keys that change the computation, with the values at which they do not. Null always passes.
_NOT_IMPLEMENTED: dict[str, tuple[Any, ...]] = {
    "attention_mode": ("gqa", "mha"),
    "attention_sink_bias": (False,),
    "attention_value_scale": (1,),
    "draft_ffn_type": ("dense", "mlp"),
    "fc_norm": (False,),
    "hidden_act": ("silu", "swish"),
    "markov_rank": (0,),
    "mlp_bias": (False,),
    "projector_type": ("dflash", "none"),
    "rope_is_neox_style": (True,),
    "target_feature_sources": (),
    "target_streams_per_layer": (1,),
}
_NOT_IMPLEMENTED_PREFIX = "selected_prefix_"

# What Meta's config class supplies when the file does not.
_META_DEFAULTS = {
    "block_size": 16,
    "mask_token_id": 201818,
    "rope_theta": 500000.0,
    "sliding_window": 2048,
    "target_layer_ids": [1, 13, 25, 37, 49],
}


def flatten(raw: Keys) -> Keys:
    """A config of any dialect as one flat set of keys.

    Adds `dflash2`, and `copies_target` if the file may repeat the target's own tensors.
    """
    if (version := raw.get(FORMAT_KEY, FORMAT_VERSION)) != FORMAT_VERSION:
        raise DFlashError(f"{FORMAT_KEY} is {version!r:.20}, from a later release. Upgrade.")
    architectures = str(raw.get("architectures"))
    sections = [_section(raw, "transformer_layer_config"), raw, _section(raw, "dflash_config")]
    keys = {
        key: value for section in sections for key, value in section.items() if value is not None
    }
    _refuse_what_is_not_implemented(keys)
    keys |= {"dflash2": "DFlash2" in architectures, "copies_target": False}

    if "speculators_model_type" in raw:
        return _from_speculators(keys)
    if raw.get("model_type") == "muse_glimmer_assistant" or "MuseGlimmerAssistant" in architectures:
        sliding = {} if "layer_types" in keys else {"use_swa": True}
        return _META_DEFAULTS | keys | sliding | {"is_causal": False}
    if "DFlash" in architectures or "dflash_config" in raw:
        return keys
    raise DFlashError(
        f"this is not a DFlash drafter (architectures: {architectures:.80}). An ordinary language "
        "model cannot draft; `dflash2 models` lists drafters. For one in a subfolder, name that."
    )


def _from_speculators(keys: Keys) -> Keys:
    kind = keys.get("speculators_model_type")
    if kind not in ("dflash", "dflash2"):
        raise DFlashError(f"speculators_model_type is {kind!r:.40}; only DFlash is supported.")
    if keys.get("target_hidden_size", keys.get("hidden_size")) != keys.get("hidden_size"):
        raise DFlashError("a target_hidden_size other than hidden_size is not supported.")
    ids = keys.get("aux_hidden_state_layer_ids")
    if not isinstance(ids, list):
        raise DFlashError("aux_hidden_state_layer_ids must be a list of layer numbers.")
    translated = {
        # Their index 0 is the embedding.
        "target_layer_ids": [whole_number("aux_hidden_state_layer_ids", i) - 1 for i in ids],
        "dflash2": keys["dflash2"] or kind == "dflash2",
        "copies_target": True,
    }
    if flag("sliding_window_non_causal", keys.get("sliding_window_non_causal", False)):
        translated["is_causal"] = False
    return keys | translated


def _refuse_what_is_not_implemented(keys: Keys) -> None:
    for key, value in keys.items():
        harmless = (
            (False,) if key.startswith(_NOT_IMPLEMENTED_PREFIX) else _NOT_IMPLEMENTED.get(key)
        )
        if harmless is not None and value not in harmless:
            raise DFlashError(
                f"{key} is {value!r:.40}, which changes the computation in a way that is not "
                "implemented. Use a plain DFlash drafter; `dflash2 models` lists them."
            )


def _section(raw: Keys, name: str) -> Keys:
    section = raw.get(name)
    if not isinstance(section, dict | None):
        raise DFlashError(f"{name} must be a JSON object.")
    return section or {}
