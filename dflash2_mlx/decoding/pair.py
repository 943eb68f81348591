"""A drafter joined to a target, after every check that they work together."""

from dataclasses import dataclass

import mlx.nn as nn

from ..drafter.fit import TargetShape, check_fit
from ..drafter.model import Drafter, drafter_dtype
from ..errors import DFlashError
from ..kernels.choice import Kernels, choose_kernels
from ..kernels.examples import Shapes
from ..target.parts import TargetParts, find_parts, model_name
from ..target.probe import probe
from .record import Record, record_of


@dataclass(frozen=True)
class Pair:
    target: TargetParts
    drafter: Drafter  # in the precision that suits the target
    kernels: Kernels
    record: Record
    takes_trees: bool


def make_pair(model: nn.Module, drafter: Drafter) -> Pair:
    """The costly steps run once for each model, so this is cheap to call for every sequence."""
    if not isinstance(drafter, Drafter):
        raise DFlashError(
            "draft_model must be a DFlash drafter from `load_drafter` or `load`, "
            f"not a {type(drafter).__module__}.{type(drafter).__name__}."
        )
    config, target = drafter.config, find_parts(model)
    shape = TargetShape(target.hidden_size, target.vocab_size, target.layers)
    check_fit(config, shape, "The drafter", model_name(model))
    takes_trees = probe(model, target, config.target_layer_ids)
    record = record_of(model, drafter)
    drafter = drafter.computing_in(drafter_dtype(target.dtype))
    shapes = Shapes(
        rows=config.block_size,
        width=config.hidden_size,
        taps=config.conv_kernel_size,
        group=config.conv_group_size,
        vocab=config.draft_vocab_size or target.vocab_size,
        top_k=config.selector_top_k,
        rank=config.selector_rank,
        dtype=drafter.dtype,
        logits_dtype=drafter.dtype if config.draft_vocab_size else target.logits_dtype,
    )
    return Pair(target, drafter, choose_kernels(shapes), record, takes_trees)
