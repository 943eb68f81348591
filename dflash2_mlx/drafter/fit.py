"""Whether a drafter was made for a target."""

import math
from dataclasses import dataclass

from ..errors import DFlashError
from .config import Config, DrafterConfig


@dataclass(frozen=True)
class TargetShape:
    """A target's sizes. None stands for one that its config does not state."""

    hidden_size: int | None
    vocab_size: int | None
    layers: int | None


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
    if found := mismatches(config, target):
        listed = "".join(f"\n  {line}" for line in found)
        raise DFlashError(
            f"{drafter} does not fit {model}:{listed}\nUse the drafter trained for this model."
        )
