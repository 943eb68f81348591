"""From a model and any kind of drafter to the proposer for the two."""

from typing import Any

import mlx.nn as nn

from ..drafter.fit import TargetShape, check_fit
from ..drafter.model import Drafter
from ..drafter.mtp.head import MtpHead
from ..errors import DFlashError
from ..target.parts import find_parts, model_name
from .dflash import DFlashProposer
from .mtp import MtpProposer
from .protocol import LatticeProposer


def proposer_for(model: nn.Module, drafter: Any) -> LatticeProposer | None:
    """Refuses what is no drafter, and a drafter of another shape."""
    if drafter is None or isinstance(drafter, LatticeProposer):
        return drafter
    if not isinstance(drafter, Drafter | MtpHead):
        raise DFlashError(
            "draft_model must be a DFlash drafter, or DSpark or MTP, from `load_drafter` or "
            f"`load`, not a {type(drafter).__module__}.{type(drafter).__name__}."
        )
    parts = find_parts(model)
    shape = TargetShape(parts.hidden_size, parts.vocab_size, parts.layers)
    check_fit(drafter.config, shape, "The drafter", model_name(model))
    if isinstance(drafter, MtpHead):
        return MtpProposer(model, drafter)
    return DFlashProposer(model, drafter)
