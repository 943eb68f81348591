"""A drafter's configuration, in whatever dialect, settled into a frozen dataclass."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..checks import MAX_BLOCK_SIZE, flag, number, whole_number
from ..errors import DFlashError
from .dialects import flatten, is_block_drafter
from .keys import MAX_SIZE, Keys, Kind, check_format, size
from .mtp.config import MtpConfig, describes_head, parse_head
from .rope import Rope, parse_rope

_MAX_LAYERS = 256
_DFLASH2_KEYS = ("conv_kernel_size", "conv_group_size", "selector_rank", "selector_top_k")
_USUAL_CANDIDATES = 16  # where no selector names a number
# DSpark drafters with full attention fade in long contexts, unless they see only this much.
_DSPARK_WINDOW = 4096


@dataclass(frozen=True)
class DrafterConfig:
    hidden_size: int
    intermediate_size: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    attention_bias: bool
    rms_norm_eps: float
    rope: Rope
    windows: tuple[int | None, ...]  # one for each layer; None sees the whole context
    causal: tuple[bool, ...]  # one for each layer: whether rows of a block see only earlier ones

    block_size: int  # the trained number of drafts, plus the anchor
    mask_token_id: int
    sample_from_anchor: bool  # each row, the anchor's too, predicts the token after its own

    target_layer_ids: tuple[int, ...]
    num_target_layers: int | None
    vocab_size: int | None  # the target's; DFlash 1 need not state it
    draft_vocab_size: int | None  # set if the drafter has a head of its own, for fewer tokens
    skipped_tensors: tuple[str, ...]  # the starts of names that the file may have besides
    input_embedding_scale: float
    output_multiplier: float
    final_logit_softcapping: float  # 0 for none

    selector_top_k: int
    # 0 in DFlash 1, which has neither convolution nor selector.
    conv_kernel_size: int = 0
    conv_group_size: int = 0
    selector_rank: int = 0
    markov_rank: int = 0  # DSpark's

    @property
    def kind(self) -> Kind:
        if self.markov_rank:
            return "DSpark"
        return "DFlash 2" if self.selector_rank else "DFlash 1"


Config = DrafterConfig | MtpConfig


def parse_config(raw: Keys, path: Path) -> Config:
    try:
        check_format(raw)
        if describes_head(raw) and not is_block_drafter(raw):
            return parse_head(raw)
        return _parse(flatten(raw))
    except DFlashError as error:
        raise DFlashError(f"{path}: {error}") from None


def _parse(keys: Keys) -> DrafterConfig:
    windows = _windows(keys)
    causal = keys.get("is_causal", keys.get("causal"))
    from_anchor = flag("sample_from_anchor", keys.get("sample_from_anchor", False))
    return DrafterConfig(
        **_widths(keys),
        **_vocabulary_and_selector(keys),
        attention_bias=flag("attention_bias", keys.get("attention_bias", False)),
        rms_norm_eps=number("rms_norm_eps", keys.get("rms_norm_eps"), 1e-30, 1),
        windows=tuple(w or _DSPARK_WINDOW for w in windows) if keys["dspark"] else windows,
        causal=tuple(
            w is not None if causal is None else flag("is_causal", causal) for w in windows
        ),
        block_size=size(keys, "block_size", high=MAX_BLOCK_SIZE - from_anchor) + from_anchor,
        sample_from_anchor=from_anchor,
        target_layer_ids=_layer_ids(keys),
        num_target_layers=size(keys, "num_target_layers") if "num_target_layers" in keys else None,
        skipped_tensors=keys["skipped_tensors"],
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
    stated = dflash2 or keys["dspark"] or "vocab_size" in keys or "draft_vocab_size" in keys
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


def _windows(keys: Keys) -> tuple[int | None, ...]:
    layers = size(keys, "num_hidden_layers", high=_MAX_LAYERS)
    known = ("full_attention", "sliding_attention")
    kinds = keys.get("layer_types", [known[0]] * layers)
    if not isinstance(kinds, list) or len(kinds) != layers or any(k not in known for k in kinds):
        raise DFlashError(f"layer_types must list one of {known} for each of {layers} layers.")
    sliding = [kind == "sliding_attention" for kind in kinds]
    if flag("use_swa", keys.get("use_swa", False)) and not any(sliding):
        sliding = [True] * layers
    key = "swa_window_size" if "swa_window_size" in keys else "sliding_window"
    return tuple(size(keys, key, 2, 2**30) if slides else None for slides in sliding)


def _layer_ids(keys: Keys) -> tuple[int, ...]:
    ids = keys.get("target_layer_ids")
    if not isinstance(ids, list) or not 0 < len(ids) <= _MAX_LAYERS:
        raise DFlashError(f"target_layer_ids must list 1 to {_MAX_LAYERS} layer numbers.")
    return tuple(whole_number("target_layer_ids", index, 0, MAX_SIZE) for index in ids)
