"""The check, once for each model, that chains, trees and packed passes equal plain steps."""

import logging
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.cache import make_prompt_cache

from ..errors import warn
from .attention import has_other_rope
from .block import CacheId, Rows, Verified
from .options import CacheOptions
from .parts import model_name

if TYPE_CHECKING:
    from .target import Target

_log = logging.getLogger("dflash2_mlx")

# Errors relative to the logits' spread. Two passes of one shape round alike, so the first bound
# is tight. Against plain steps, 16-bit rounding adds up over the layers and can flip an expert.
_BETWEEN_LIKE_PASSES = 1e-3
_FROM_PLAIN_IN_FLOAT32 = 1e-2
_FROM_PLAIN_IN_16_BITS = 0.5


class Verdicts(NamedTuple):
    fault: str | None  # why drafting would give wrong text; then only plain steps are right
    takes_trees: bool = False  # or else only chains
    packs: bool = False  # or else sequences take turns
    packs_attention: bool = False  # or else attention layers are packed the general way


def probe(target: "Target") -> Verdicts:
    with closing(_Trial(target)) as trial:
        return _verdicts(trial, target.model)


def _verdicts(trial: "_Trial", model: nn.Module) -> Verdicts:
    try:
        trial.read_prompt()
        fault = trial.fault_in_chains()
    except Exception as error:  # a model's own code can raise anything
        fault = f"its layers cannot be followed ({type(error).__name__}: {error})"
    if fault or not trial.drops_rows:
        return Verdicts(fault)
    name = model_name(model)
    trees = not has_other_rope(model) and _passes(
        trial.trees_are_right, logging.WARNING, f"Trees failed on {name}, so it gets chains"
    )
    for packs_attention, level in [(True, logging.DEBUG), (False, logging.INFO)]:
        tried = Verdicts(None, trees, True, packs_attention)
        # Many models cannot be packed, and say so by raising.
        if _passes(partial(trial.packing_is_right, tried), level, f"Packed rows failed on {name}"):
            return tried
    return Verdicts(None, trees)


def _passes(check: Callable[[], bool], level: int, on_crash: str) -> bool:
    try:
        return check()
    except Exception as error:  # whatever the model makes of it, the slower way still serves
        _log.log(level, "%s (%s: %s).", on_crash, type(error).__name__, error)
        return False


class _Trial:
    """Three tokens after a short prompt, stepped by mlx-lm and verified among other rows by us."""

    def __init__(self, target: "Target") -> None:
        self._target = target
        self._handles: list[int] = []
        # Ordinary tokens, away from the special ones at both ends of a vocabulary.
        vocab = target.parts.vocab_size
        tokens = [(vocab // 8 + index * (1 + vocab // 200)) % vocab for index in range(9)]
        self._prompt, self._path = mx.array(tokens[:2]), tokens[2:5]
        self._decoys = tokens[5:7], tokens[7:]
        self._is_float32 = target.parts.dtype == mx.float32
        self._bound = _FROM_PLAIN_IN_FLOAT32 if self._is_float32 else _FROM_PLAIN_IN_16_BITS

    def close(self) -> None:
        for handle in self._handles:
            self._target.free(handle)

    def read_prompt(self) -> None:
        target = self._target
        model: Any = target.model
        cache = make_prompt_cache(model)
        model(self._prompt[None], cache=cache)
        self._plain = mx.concatenate([model(mx.array([[t]]), cache=cache)[0] for t in self._path])
        self._start = self._empty()
        target.read(self._start, self._prompt)
        self.drops_rows = target.drops_rows(self._start)

    def fault_in_chains(self) -> str | None:
        """What is wrong, if anything, with two chains that differ only in their dropped rows."""
        ours, other = (
            self._kept_then_stepped(self._after_prompt(), self._path[:2] + decoys, None, [0, 1])
            for decoys in self._decoys
        )
        if not _alike(ours, other):
            return "refused drafts leave a trace in its state"
        drift = _error(ours, self._plain)
        if not drift <= self._bound:
            if self._is_float32:
                return "several rows at once give other logits than one row at a time"
            warn(
                f"On {model_name(self._target.model)}, several rows at once move the logits by "
                f"{drift:.0%} of their spread. Rounding in 16 bits can do that. "
                "If the text reads worse than plain decoding's, run without drafts."
            )
        if not self._is_float32:
            self._bound = max(self._bound, 2 * drift)  # the other checks round as much
        return None

    def trees_are_right(self) -> bool:
        return self._paths_ignore_other_branches() and self._row_order_is_of_no_account()

    def packing_is_right(self, tried: Verdicts) -> bool:
        """Checks two sequences of unequal length, packed in either order, and a step after."""
        first, second, third = self._path
        decoy, with_tree = self._decoys[0][0], tried.takes_trees
        tokens = [first, decoy, second] if with_tree else [first, second, decoy]
        parents = [-1, 0, 0] if with_tree else None
        paths, results = ([0, 2] if with_tree else [0, 1], [0]), []
        for order in (1, -1):
            caches = self._after_prompt(), self._after_prompt()
            self._target.read(caches[1], mx.array([first]))
            blocks = [(caches[0], tokens, parents), (caches[1], [second, decoy], None)]
            logits, passed = [], self._verify(blocks[::order], tried)[::order]
            for cache, verified, path in zip(caches, passed, paths, strict=True):
                self._target.keep({cache: path})
                logits.append(verified.logits[mx.array(path)])
            steps = self._verify([(cache, [third], None) for cache in caches], tried)
            results.append(mx.concatenate([logits[0], steps[0].logits, logits[1], steps[1].logits]))
        plain = mx.concatenate([self._plain, self._plain[1:]])
        return _alike(*results) and _error(results[0], plain) <= self._bound

    def _paths_ignore_other_branches(self) -> bool:
        first, second, third = self._path
        on_path = []
        for sibling, nephew in self._decoys:
            cache, tokens = self._after_prompt(), [first, sibling, second, nephew, third]
            (verified,) = self._verify([(cache, tokens, [-1, 0, 0, 1, 2])])
            self._target.keep({cache: [0, 2]})
            (stepped,) = self._verify([(cache, [third], None)])
            on_path.append(mx.concatenate([verified.logits[::2], stepped.logits]))
        plain = mx.concatenate([self._plain, self._plain[2:]])
        return _alike(*on_path) and _error(on_path[0], plain) <= self._bound

    def _row_order_is_of_no_account(self) -> bool:
        """Checks that one tree gives the same logits in two orders of its rows.

        Finds wrong positions and wrong kept rows, which 16-bit rounding hides from the loose bound.
        With no prompt a child attends to two rows, whose sum rounds alike in any order.
        """
        (root, child), decoys, star = self._path[:2], self._decoys[0], [-1, 0, 0, 0]
        orders = [([root, child, *decoys], [0, 1]), ([root, *decoys, child], [0, 3])]
        return _alike(
            *(self._kept_then_stepped(self._empty(), t, star, path) for t, path in orders)
        )

    def _kept_then_stepped(
        self, cache: CacheId, tokens: list[int], parents: list[int] | None, path: list[int]
    ) -> mx.array:
        """The logits of the rows on `path`, and of a plain step after keeping them."""
        (verified,) = self._verify([(cache, tokens, parents)])
        self._target.keep({cache: path})
        (stepped,) = self._verify([(cache, self._path[2:], None)])
        logits = mx.concatenate([verified.logits[mx.array(path)], stepped.logits])
        mx.eval(logits)
        return logits

    def _verify(
        self,
        blocks: Sequence[tuple[CacheId, list[int], list[int] | None]],
        tried: Verdicts | None = None,
    ) -> list[Verified]:
        rows = [Rows(cache, mx.array(tokens), parents) for cache, tokens, parents in blocks]
        return self._target.verify(rows, verdicts=tried)

    def _empty(self) -> CacheId:
        self._handles.append(cache := self._target.new(CacheOptions()))
        return cache

    def _after_prompt(self) -> CacheId:
        snapshot = self._target.save(self._start)
        self._handles += [snapshot, cache := self._target.fork(self._start, snapshot)]
        return cache


def _alike(one: mx.array, other: mx.array) -> bool:
    return _error(one, other) <= _BETWEEN_LIKE_PASSES


def _error(got: mx.array, expected: mx.array) -> float:
    # Some models rule tokens out with -inf.
    got, expected = (mx.where(mx.isinf(x), 0, x).astype(mx.float32) for x in (got, expected))
    spread = expected.var(axis=-1).mean()
    return float(mx.sqrt(mx.square(got - expected).mean() / (spread + 1e-12)))
