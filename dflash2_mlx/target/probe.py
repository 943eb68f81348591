"""The check, once for each model, that verifying and keeping rows equals plain steps."""

from collections.abc import Sequence
from typing import Any
from weakref import WeakValueDictionary

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.cache import make_prompt_cache

from ..errors import DFlashError
from .cache import TargetCache
from .cache_options import CacheOptions
from .parts import TargetParts, model_name
from .passes import Target

_passed: WeakValueDictionary[tuple[int, tuple[int, ...]], nn.Module] = WeakValueDictionary()

# Errors relative to the logits' spread. Two passes of one shape round alike, so the first bound
# is tight. Against plain steps, 16-bit rounding adds up over the layers and can flip an expert.
_TRACE_OF_DROPPED_ROWS = 1e-3
_FROM_PLAIN_IN_FLOAT32 = 1e-2
_FROM_PLAIN_IN_16_BITS = 0.5


def probe(model: nn.Module, parts: TargetParts, layer_ids: Sequence[int]) -> None:
    key = (id(model), tuple(layer_ids))
    if _passed.get(key) is model:
        return
    try:
        fault = _fault(model, parts, layer_ids)
    except (AttributeError, IndexError, KeyError, TypeError, ValueError) as error:
        fault = f"its layers cannot be followed ({type(error).__name__}: {error})"
    if fault:
        raise DFlashError(
            f"Drafting for {model_name(model)} would give wrong text: {fault}. "
            "Run it without a drafter."
        )
    _passed[key] = model


def _fault(model: Any, parts: TargetParts, layer_ids: Sequence[int]) -> str | None:
    # Ordinary tokens, away from the special ones at both ends of a vocabulary.
    vocab = parts.vocab_size
    tokens = (vocab // 8 + mx.arange(9) * (1 + vocab // 200)) % vocab
    prompt, kept, following, dropped = tokens[:2], tokens[2:4], tokens[4:5], tokens[5:]

    def after_dropping(rows: mx.array) -> mx.array:
        target = Target(model, TargetCache(model, CacheOptions()), layer_ids)
        target.read(prompt)
        verified = target.verify(mx.concatenate([kept, rows]))
        verified.keep(len(kept))
        logits = mx.concatenate([verified.logits[: len(kept)], target.verify(following).logits])
        mx.eval(logits)
        return logits

    ours = after_dropping(dropped[:2])
    cache = make_prompt_cache(model)
    model(prompt[None], cache=cache)
    plain = mx.concatenate([model(token[None, None], cache=cache)[0] for token in tokens[2:5]])

    if not _error(after_dropping(dropped[2:]), ours) <= _TRACE_OF_DROPPED_ROWS:
        return "refused drafts leave a trace in its state"
    bound = _FROM_PLAIN_IN_FLOAT32 if parts.dtype == mx.float32 else _FROM_PLAIN_IN_16_BITS
    if not _error(ours, plain) <= bound:
        return "several rows at once give other logits than one row at a time"
    return None


def _error(got: mx.array, expected: mx.array) -> float:
    # Some models rule tokens out with -inf.
    got, expected = (mx.where(mx.isinf(x), 0, x).astype(mx.float32) for x in (got, expected))
    spread = expected.var(axis=-1).mean()
    return float(mx.sqrt(mx.square(got - expected).mean() / (spread + 1e-12)))
