"""A drafter's `config.json`, settled into one frozen dataclass."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..checks import MAX_BLOCK_SIZE, number, whole_number
from ..errors import DFlashError
from ..files import read_json

_MAX_LAYERS = 1024
_MAX_SIZE = 2**24


@dataclass(frozen=True)
class DrafterConfig:
    hidden_size: int
    intermediate_size: int
    vocab_size: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    rms_norm_eps: float
    rope_theta: float
    windows: tuple[int | None, ...]  # one for each layer; None sees the whole context
    causal: tuple[bool, ...]  # one for each layer: whether rows of a block see only earlier ones
    block_size: int
    mask_token_id: int
    target_layer_ids: tuple[int, ...]
    num_target_layers: int | None
    input_embedding_scale: float
    output_multiplier: float
    final_logit_softcapping: float  # 0 for none
    conv_kernel_size: int
    conv_group_size: int
    selector_rank: int
    selector_top_k: int


def read_config(path: Path) -> DrafterConfig:
    raw = read_json(path)
    try:
        return _parse(raw)
    except DFlashError as error:
        raise DFlashError(f"{path}: {error}") from None


def _parse(raw: dict[str, Any]) -> DrafterConfig:
    architectures = raw.get("architectures")
    if "dflash_config" not in raw or "DFlash2DraftModel" not in str(architectures):
        raise DFlashError(
            f"this is not a DFlash 2 drafter in z-lab's layout (architectures: {architectures}). "
            "Name the drafter trained for your model, such as incoai/Qwen3.8-27B-DFlash2; "
            "an ordinary language model cannot draft."
        )
    rope = raw.get("rope_parameters") or raw.get("rope_scaling") or {}
    sections = (raw, rope, raw["dflash_config"])
    if not all(isinstance(section, dict) for section in sections):
        raise DFlashError("dflash_config and rope_parameters must be JSON objects.")
    keys = {key: v for section in sections for key, v in section.items() if v is not None}
    for key, supported in {"hidden_act": "silu", "rope_type": "default", "type": "default"}.items():
        if keys.get(key, supported) != supported:
            raise DFlashError(f"{key} is {keys[key]!r}; only {supported!r} is supported.")

    def size(key: str, low: int = 1, high: int = _MAX_SIZE) -> int:
        return whole_number(key, keys.get(key), low, high)

    layers = size("num_hidden_layers", high=_MAX_LAYERS)
    kinds = keys.get("layer_types", ["full_attention"] * layers)
    known = ("full_attention", "sliding_attention")
    if not isinstance(kinds, list) or len(kinds) != layers or any(k not in known for k in kinds):
        raise DFlashError(f"layer_types must list one of {known} for each of {layers} layers.")
    windows = [size("sliding_window", 2) if k == "sliding_attention" else None for k in kinds]
    taps = keys.get("target_layer_ids")
    if not isinstance(taps, list) or not taps:
        raise DFlashError("target_layer_ids must be a list of layer numbers.")
    vocab_size = size("vocab_size")

    return DrafterConfig(
        hidden_size=size("hidden_size"),
        intermediate_size=size("intermediate_size"),
        vocab_size=vocab_size,
        num_attention_heads=size("num_attention_heads"),
        num_key_value_heads=size("num_key_value_heads"),
        head_dim=size("head_dim"),
        rms_norm_eps=number("rms_norm_eps", keys.get("rms_norm_eps"), 0),
        rope_theta=number("rope_theta", keys.get("rope_theta"), 1),
        windows=tuple(windows),
        causal=tuple(bool(keys.get("is_causal", window is not None)) for window in windows),
        block_size=size("block_size", high=MAX_BLOCK_SIZE),
        mask_token_id=size("mask_token_id", 0, vocab_size - 1),
        target_layer_ids=tuple(whole_number("target_layer_ids", i, 0, _MAX_LAYERS) for i in taps),
        num_target_layers=size("num_target_layers") if "num_target_layers" in keys else None,
        input_embedding_scale=number("input_embedding_scale", keys.get("input_embedding_scale", 1)),
        output_multiplier=number("output_multiplier", keys.get("output_multiplier", 1), 1e-9),
        final_logit_softcapping=number(
            "final_logit_softcapping", keys.get("final_logit_softcapping", 0)
        ),
        conv_kernel_size=size("conv_kernel_size", high=16),
        conv_group_size=size("conv_group_size"),
        selector_rank=size("selector_rank"),
        selector_top_k=size("selector_top_k", high=min(vocab_size, 256)),
    )
