"""What a drafter is, whatever file it came from, and whether it was made for a target."""

import math
from dataclasses import dataclass
from typing import Literal

from mlx_lm.models import qwen3_5

from ..errors import DFlashError

Kind = Literal["DFlash 2", "DSpark", "DFlash 1", "MTP"]  # as a rule, the fastest comes first


@dataclass(frozen=True)
class Rope:
    """The drafter's own rotary positions, whatever the target's are."""

    dims: int  # the first channels of a head, which rotate
    theta: float
    kind: str = "default"
    factor: float = 1.0
    original_length: float = 4096.0
    # In turns over the original length: faster pairs are left alone, slower ones are stretched.
    fast: float = 32.0
    slow: float = 1.0
    truncate: bool = True
    attention_factor: float = 1.0  # on the rotated channels of queries and keys alike
    interleaved: bool = False  # a pair is two neighbours, and not a channel from each half


@dataclass(frozen=True)
class DrafterConfig:
    """A drafter of whole blocks: DFlash 1, DFlash 2 or DSpark."""

    hidden_size: int
    intermediate_size: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    attention_bias: bool
    attention_sinks: bool  # a logit for each head, which joins the softmax and has no value
    attention_value_scale: float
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
    has_embed_tokens: bool  # a table of its own, in place of the target's
    has_mask_embedding: bool  # a row of its own for the mask, in place of the table's
    takes_target_scale: bool  # whether rows are scaled as the target scales its own, as Gemma does
    input_embedding_scale: float
    output_multiplier: float
    final_logit_softcapping: float  # 0 for none

    selector_top_k: int
    # 0 in DFlash 1, which has neither convolution nor selector.
    conv_kernel_size: int = 0
    conv_group_size: int = 0
    selector_rank: int = 0
    markov_rank: int = 0  # DSpark's

    # Laguna's.
    norms_taps: bool = False  # each tap has a norm of its own, before `fc`
    norms_context: bool = False  # the context passes each layer's input norm, as the block does
    gates_heads: bool = False  # the block's input weighs each head's output

    @property
    def drafts(self) -> int:
        """Of a block as it was trained."""
        return max(self.block_size - 1, 1)

    @property
    def has_usual_rope(self) -> bool:
        """Whether the whole head rotates, in halves."""
        return self.rope.dims == self.head_dim and not self.rope.interleaved

    @property
    def kind(self) -> Kind:
        if self.markov_rank:
            return "DSpark"
        return "DFlash 2" if self.selector_rank else "DFlash 1"


@dataclass(frozen=True)
class MtpConfig:
    """An MTP head. Its layer is like its target's."""

    layer: qwen3_5.TextModelArgs
    reads_normed: bool  # whether the target's rows pass its final norm first
    block_size: int  # a usual one, with the anchor; it is no limit

    hidden_size: int
    num_key_value_heads: int
    head_dim: int
    vocab_size: int
    num_target_layers: int

    kind: Kind = "MTP"
    windows: tuple[int | None, ...] = (None,)  # with a window, acceptance collapses
    skipped_tensors: tuple[str, ...] = ()

    @property
    def target_layer_ids(self) -> tuple[int, ...]:
        return (self.num_target_layers - 1,)


Config = DrafterConfig | MtpConfig


@dataclass(frozen=True)
class TargetShape:
    """A target's sizes and type. None stands for one that its config does not state."""

    hidden_size: int | None
    vocab_size: int | None
    layers: int | None
    model_type: str | None


def mismatches(config: Config, target: TargetShape) -> list[str]:
    sizes = [
        ("hidden size", config.hidden_size, target.hidden_size),
        ("vocabulary", config.vocab_size, target.vocab_size),
        ("number of target layers", config.num_target_layers, target.layers),
    ]
    found = [
        f"{what}: the drafter expects {expected}, the model has {actual}"
        for what, expected, actual in sizes
        if None not in (expected, actual) and expected != actual
    ]
    if target.layers is not None and max(config.target_layer_ids) >= target.layers:
        found.append(
            f"layer ids: the drafter reads {list(config.target_layer_ids)}, "
            f"the model has {target.layers} layers (0 to {target.layers - 1})"
        )
    if (
        isinstance(config, DrafterConfig)
        and config.vocab_size is None
        and config.mask_token_id >= (target.vocab_size or math.inf)
    ):
        found.append(
            f"vocabulary: the drafter's mask is token {config.mask_token_id}, "
            f"the model has {target.vocab_size} tokens"
        )
    return found


def check_fit(config: Config, target: TargetShape, drafter: str, model: str) -> None:
    if target.model_type == "kimi_k3":
        raise DFlashError(
            f"{drafter} cannot draft for {model}: Kimi K3's drafters read a mixture of its "
            "layers' sums, which is not implemented. Run it without a drafter."
        )
    if found := mismatches(config, target):
        listed = "".join(f"\n  {line}" for line in found)
        raise DFlashError(
            f"{drafter} does not fit {model}:{listed}\nUse the drafter trained for this model."
        )
