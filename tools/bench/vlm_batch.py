"""mlx-vlm's drafted batch as an arm, where the vision extra is installed."""

from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten
from mlx_lm import sample_utils
from mlx_lm.tokenizer_utils import TokenizerWrapper

from dflash2_mlx.decoding.decoder import Decoder
from dflash2_mlx.errors import DFlashError
from dflash2_mlx.versions import check_versions

from .arms import GREEDY, Arm, Prompts, Sampling, Yielded, is_dflash
from .official import drafter_values, with_weights_of

_BLOCK_SIZE = 5  # the most that mlx-vlm takes unless it is told otherwise


def vlm_batch_arm(decoder: Decoder, tokenizer: TokenizerWrapper, folder: Path) -> Arm:
    """Its own loop and classes, on our arrays. Refuses a pair that it cannot run."""
    check_versions("mlx-vlm")
    if not is_dflash(ours := decoder.drafter) or ours.config.kind != "DFlash 2":
        raise DFlashError("It is timed only with a DFlash 2 drafter.")
    from mlx_vlm.generate import BatchGenerator
    from mlx_vlm.speculative.drafters.dflash2 import DFlash2DraftModel, ModelConfig
    from mlx_vlm.utils import StoppingCriteria

    def run(prompts: Prompts, max_tokens: int, sampling: Sampling) -> Iterator[Yielded]:
        ends = StoppingCriteria(list(tokenizer.eos_token_ids), tokenizer)
        generator = BatchGenerator(
            model.language_model,
            SimpleNamespace(stopping_criteria=ends),
            sampler=sample_utils.make_sampler(sampling.temp, top_k=sampling.top_k),
            greedy_sampling=not sampling.temp,
            prefill_batch_size=len(prompts),
            completion_batch_size=len(prompts),
            draft_model=drafter,
            draft_kind="dflash",
            manage_wired_limit=False,
        )
        embedded = (model.get_input_embeddings(mx.array([prompt])) for prompt in prompts)
        inputs = [{k: v for k, v in each.to_dict().items() if v is not None} for each in embedded]
        with closing(generator):
            generator.insert(prompts, max_tokens, inputs)
            while generator.has_work:
                tokens: dict[int, list[int]] = {}
                for response in generator.next()[1]:
                    if response.token is not None:
                        tokens.setdefault(response.uid, []).append(response.token)
                if tokens:
                    yield Yielded(tokens, len(drafter.accept_lens))

    try:
        model = _their_model(folder, decoder.model)
        values = drafter_values(ModelConfig, ours) | {
            "final_logit_softcapping": ours.config.final_logit_softcapping or None,
            "max_position_embeddings": ModelConfig.max_position_embeddings,
            "runtime_block_size": min(_BLOCK_SIZE, ours.config.block_size),
        }
        drafter = with_weights_of(ours, DFlash2DraftModel(ModelConfig(**values)))
        list(run([[0, 1], [1, 0]], 3, GREEDY))
    except Exception as error:  # mlx-vlm raises many kinds for what it does not support
        raise DFlashError(f"It cannot run this pair ({error!s:.200}).") from error
    return Arm("mlx-vlm batch", run)


def _their_model(folder: Path, ours: nn.Module) -> nn.Module:
    """Its weights are never read: a second copy might not fit, and ours may have been cast."""
    from mlx_vlm.utils import load_model

    model = load_model(folder, lazy=True)
    language_model: Any = getattr(ours, "language_model", ours)
    weights = dict(tree_flatten(language_model.parameters()))
    model.language_model.load_weights(list(weights.items()))
    return model
