"""z-lab's `dflash` package as an arm, where it is installed. It is never a dependency."""

import copy
from collections.abc import Iterator
from dataclasses import asdict, fields
from importlib.util import find_spec
from typing import Any

import mlx.nn as nn
from mlx.utils import tree_flatten
from mlx_lm.tokenizer_utils import TokenizerWrapper

from dflash2_mlx.decoding.decoder import Decoder
from dflash2_mlx.drafter.model import Drafter

from .arms import Arm, Prompts, Sampling, Yielded, is_dflash


def official_arm(decoder: Decoder, tokenizer: TokenizerWrapper, block_size: int) -> Arm | None:
    if find_spec("dflash") is None or not is_dflash(decoder.drafter) or block_size < 2:
        return None
    if not is_in_their_port(decoder.drafter):
        return None
    from dflash import model_mlx

    drafter = with_our_weights(model_mlx, decoder.drafter)
    model = copy.deepcopy(decoder.model)  # shares the arrays; their loop swaps layers for good

    def run(prompts: Prompts, max_tokens: int, sampling: Sampling) -> Iterator[Yielded]:
        options = {"temperature": sampling.temp, "top_k": sampling.top_k}
        stream = model_mlx.stream_generate(
            model, drafter, tokenizer, prompts[0], block_size, max_tokens, **options
        )
        return (
            Yielded({0: step.tokens}, cycles) for cycles, step in enumerate(stream) if step.tokens
        )

    return Arm(f"official {block_size}", run)


def is_in_their_port(drafter: Drafter) -> bool:
    """Whether their MLX port has a place for all its weights, and attends as it does."""
    config = drafter.config
    return not (
        config.attention_bias
        or config.draft_vocab_size
        or config.sample_from_anchor
        or config.rope.kind != "default"
        or not config.has_usual_rope
        or config.has_embed_tokens
        or config.has_mask_embedding
        or config.attention_sinks
        or config.attention_value_scale != 1
        or config.gates_heads
        or any("gains" in module for module in drafter.modules())
    )


def with_our_weights(model_mlx: Any, ours: Drafter) -> nn.Module:
    """Their drafter class, filled with our drafter's weights.

    Their loader takes no folder and no quantized file, and both arms must draft alike.
    """
    kind = model_mlx.DFlash2DraftModel if ours.config.selector_rank else model_mlx.DFlashDraftModel
    config = model_mlx.DFlashConfig(**drafter_values(model_mlx.DFlashConfig, ours))
    return with_weights_of(ours, kind(config))


def drafter_values(config_class: Any, ours: Drafter) -> dict[str, Any]:
    """Our drafter's config, for those fields of another package's class that it has."""
    config = ours.config
    values = asdict(config) | {
        "num_hidden_layers": len(config.windows),
        "layer_types": tuple(
            "sliding_attention" if w else "full_attention" for w in config.windows
        ),
        "sliding_window": max(filter(None, config.windows), default=None),
        "is_causal": config.causal[0] if len(set(config.causal)) == 1 else None,
        "max_position_embeddings": None,
        "rope_theta": config.rope.theta,
    }
    return {each.name: values[each.name] for each in fields(config_class) if each.name in values}


def with_weights_of(ours: Drafter, theirs: nn.Module) -> nn.Module:
    packings = {
        path: {"bits": module.bits, "group_size": module.group_size, "mode": module.mode}
        for path, module in ours.named_modules()
        if isinstance(module, nn.QuantizedLinear)
    }
    nn.quantize(theirs, class_predicate=lambda path, _: packings.get(path, False))
    weights = dict(tree_flatten(ours.parameters())).items()
    theirs.load_weights([(f"{n}.weight" if n.endswith("codebook") else n, w) for n, w in weights])
    return theirs
