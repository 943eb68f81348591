"""The check, once for each model, that verifying and keeping rows equals plain steps."""

import copy
from collections.abc import Sequence
from typing import Any
from weakref import WeakValueDictionary

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.cache import make_prompt_cache

from ..errors import DFlashError
from .caches.cache import TargetCache
from .caches.options import CacheOptions
from .parts import TargetParts, model_name
from .target import Target
from .tree_attention import has_other_rope

_Key = tuple[int, tuple[int, ...]]
_passed: WeakValueDictionary[_Key, nn.Module] = WeakValueDictionary()
_takes_trees: WeakValueDictionary[_Key, nn.Module] = WeakValueDictionary()

# Errors relative to the logits' spread. Two passes of one shape round alike, so the first bound
# is tight. Against plain steps, 16-bit rounding adds up over the layers and can flip an expert.
_TRACE_OF_DROPPED_ROWS = 1e-3
_FROM_PLAIN_IN_FLOAT32 = 1e-2
_FROM_PLAIN_IN_16_BITS = 0.5


def probe(model: nn.Module, parts: TargetParts, layer_ids: Sequence[int]) -> bool:
    """Refuses a model on which chains would be wrong. Gives whether trees are right too."""
    key = (id(model), tuple(layer_ids))
    if _passed.get(key) is model:
        return _takes_trees.get(key) is model
    try:
        trial = _Trial(model, parts, layer_ids)
        fault = trial.fault_in_chains()
    except (AttributeError, IndexError, KeyError, TypeError, ValueError) as error:
        fault = f"its layers cannot be followed ({type(error).__name__}: {error})"
    if fault:
        raise DFlashError(
            f"Drafting for {model_name(model)} would give wrong text: {fault}. "
            "Run it without a drafter."
        )
    try:
        trees = not has_other_rope(model) and trial.trees_are_right()
    except Exception:  # whatever a model makes of a tree, chains still serve
        trees = False
    if trees:
        _takes_trees[key] = model
    _passed[key] = model
    return trees


class _Trial:
    """Three tokens after a short prompt, stepped by mlx-lm and verified among other rows by us."""

    def __init__(self, model: Any, parts: TargetParts, layer_ids: Sequence[int]) -> None:
        self._model, self._layer_ids = model, layer_ids
        exact = parts.dtype == mx.float32
        self._bound = _FROM_PLAIN_IN_FLOAT32 if exact else _FROM_PLAIN_IN_16_BITS
        # Ordinary tokens, away from the special ones at both ends of a vocabulary.
        vocab = parts.vocab_size
        tokens = [(vocab // 8 + index * (1 + vocab // 200)) % vocab for index in range(9)]
        prompt, self._path = mx.array(tokens[:2]), tokens[2:5]
        self._decoys = tokens[5:7], tokens[7:]

        cache = make_prompt_cache(model)
        model(prompt[None], cache=cache)
        self._plain = mx.concatenate([model(mx.array([[t]]), cache=cache)[0] for t in self._path])
        self._start = TargetCache(model, CacheOptions())
        Target(model, self._start, layer_ids).read(prompt)

    def fault_in_chains(self) -> str | None:
        ours, other = map(self._after_chain, self._decoys)
        if not _error(other, ours) <= _TRACE_OF_DROPPED_ROWS:
            return "refused drafts leave a trace in its state"
        if not _error(ours, self._plain) <= self._bound:
            return "several rows at once give other logits than one row at a time"
        return None

    def trees_are_right(self) -> bool:
        """Three passes: one tree with two sets of decoys, and a step after the second."""
        if not self._start.drops_rows:
            return False
        first, second, third = self._path
        on_path = []
        for sibling, nephew in self._decoys:
            target = self._target()
            tokens = mx.array([first, sibling, second, nephew, third])
            verified = target.verify(tokens, [-1, 0, 0, 1, 2])
            on_path.append(verified.logits[::2])
        verified.keep([0, 2])
        stepped = target.verify(mx.array([third])).logits
        return (
            _error(*on_path) <= _TRACE_OF_DROPPED_ROWS
            and _error(on_path[0], self._plain) <= self._bound
            and _error(stepped, self._plain[2:]) <= self._bound
        )

    def _after_chain(self, decoys: list[int]) -> mx.array:
        target = self._target()
        verified = target.verify(mx.array(self._path[:2] + decoys))
        verified.keep([0, 1])
        stepped = target.verify(mx.array(self._path[2:]))
        logits = mx.concatenate([verified.logits[:2], stepped.logits])
        mx.eval(logits)
        return logits

    def _target(self) -> Target:
        cache = TargetCache(self._model, CacheOptions(), copy.deepcopy(self._start.entries))
        return Target(self._model, cache, self._layer_ids)


def _error(got: mx.array, expected: mx.array) -> float:
    # Some models rule tokens out with -inf.
    got, expected = (mx.where(mx.isinf(x), 0, x).astype(mx.float32) for x in (got, expected))
    spread = expected.var(axis=-1).mean()
    return float(mx.sqrt(mx.square(got - expected).mean() / (spread + 1e-12)))
