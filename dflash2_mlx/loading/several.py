"""One model with several drafters, for comparing them."""

from collections.abc import Callable
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.tokenizer_utils import TokenizerWrapper

from ..drafter.checkpoint import Bits, Checkpoint
from ..drafter.network import drafter_dtype
from ..system.memory import warn_if_too_large, weight_bytes
from ..target.parts import find_parts
from .load import load_models
from .pairing import Announce, named_drafter
from .target_files import TargetFiles


def load_with_drafters(
    files: TargetFiles,
    names: list[str],
    *,
    draft_bits: Bits,
    announce: Announce,
    check_choice: Callable[[nn.Module | None, bool], None],
    **options: Any,
) -> tuple[nn.Module, TokenizerWrapper, list[nn.Module]]:
    """As `load_models`, with a drafter for each name. All are checked before weights are read."""
    checkpoints: list[Checkpoint] = []

    def check_drafters(empty: nn.Module | None, _: bool) -> None:
        sources = [named_drafter(name, files.repository, files.config, announce) for name in names]
        check_choice(empty, True)
        if files.repository.folder:
            files.fetch()  # a damaged folder is refused before the drafters are downloaded
        checkpoints.extend(Checkpoint(source) for source in sources)

    model, tokenizer, _ = load_models(
        files, False, draft_bits=draft_bits, check_choice=check_drafters, **options
    )
    precision = drafter_dtype(find_parts(model).dtype)
    drafter_bytes = sum(each.bytes_in_memory(draft_bits, precision) for each in checkpoints)
    warn_if_too_large(weight_bytes(model) + drafter_bytes)
    drafters: list[nn.Module] = [each.load(draft_bits, precision) for each in checkpoints]
    mx.clear_cache()
    return model, tokenizer, drafters
