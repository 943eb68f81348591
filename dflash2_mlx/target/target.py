"""The two passes over the target: reading a prompt's chunk, and verifying a chain or a tree."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from .caches.cache import TargetCache
from .caches.recurrent import is_gated_delta
from .tree import Kept, Tree
from .tree_attention import TreeRope, rotates_by_position
from .tree_mixer import TreeMixer
from .view import RecordingView, Tape


@dataclass(frozen=True)
class Verified:
    logits: mx.array  # [rows, vocab]; each row is for the token after its own
    features: mx.array  # [rows, taps * hidden]
    # Call once, before the next pass, with the rows of one path from the root: at least [0].
    keep: Callable[[Sequence[int]], None]


class Target:
    """A model and one sequence's cache. The model itself is never changed."""

    def __init__(self, model: nn.Module, cache: TargetCache, layer_ids: Sequence[int] = ()) -> None:
        self.cache = cache
        self._model = model
        self._tapped = [model.layers[index] for index in layer_ids]
        # Two views, as recording for `keep` would hold gigabytes through a long chunk.
        self._reading = RecordingView(model, self._tapped)
        self._verifying = RecordingView(model, self._tapped + cache.recorded_modules())

    def read(self, tokens: mx.array) -> mx.array:
        """Keeps every row and returns its features. The head never runs."""
        _, tape, _ = self._run(self._reading, tokens, self.cache.entries)
        self.cache.quantize_when_due()
        return self._features(tape, len(tokens))

    def verify(self, tokens: mx.array, parents: Sequence[int] | None = None) -> Verified:
        """`parents[i]` is the earlier row that row i continues, or -1 for row 0. None is a chain.

        A tree has at most 64 rows, and needs a model for which `probe` returned True.
        """
        tree = _tree_of(parents, len(tokens))
        if tree is None:
            view, given = self._verifying, self.cache.for_block()
        else:
            view, given = self._branching, self.cache.for_tree(tree)
        # A deep model's graph takes milliseconds to build, and after a wait the GPU is idle.
        start_at = self._tapped if len(tokens) > 1 else []
        logits, tape, saved = self._run(view, tokens, given, start_at)
        if len(tokens) == 1:
            saved = []  # the row is always kept, and a snapshot would stop its write in place

        def keep(rows: Sequence[int]) -> None:
            kept = _kept_of(rows, tree, len(tokens))
            if kept.dropped and self.cache.drops_rows:
                self.cache.keep(given, saved, tape, kept)
            elif kept.dropped:
                self.cache.restore(saved)
                self._reading(tokens[: kept.count], self.cache.for_block())
            self.cache.quantize_when_due()

        return Verified(logits, self._features(tape, len(tokens)), keep)

    @cached_property
    def _branching(self) -> RecordingView:
        return RecordingView(self._model, self._tapped + self.cache.recorded_modules(), _for_trees)

    def _run(
        self,
        view: RecordingView,
        tokens: mx.array,
        entries: list[Any],
        start_at: Sequence[nn.Module] = (),
    ) -> tuple[mx.array, Tape, list[Any]]:
        saved = self.cache.save()
        try:
            return *view(tokens, entries, start_at), saved
        except BaseException:  # Ctrl-C must not leave some layers ahead of the others
            self.cache.restore(saved)
            raise

    def _features(self, tape: Tape, rows: int) -> mx.array:
        if not self._tapped:
            return mx.zeros((rows, 0))
        return mx.concatenate([tape[id(layer)].output for layer in self._tapped], -1).squeeze(0)


def _tree_of(parents: Sequence[int] | None, rows: int) -> Tree | None:
    """None for a chain, which needs no mask array."""
    if parents is None or list(parents) == list(range(-1, rows - 1)):
        return None
    if len(parents) != rows:
        raise ValueError(f"{rows} rows need as many parents, not {len(parents)}")
    return Tree(parents)


def _kept_of(rows: Sequence[int], tree: Tree | None, verified: int) -> Kept:
    kept = Kept(rows, verified)
    if not rows or kept.dropped < 0 or (not tree.is_path(rows) if tree else kept.moved):
        raise ValueError(f"rows {list(rows)} are not a path from the root")
    return kept


def _for_trees(module: Any) -> Any:
    if rotates_by_position(module):
        return TreeRope(module)
    return TreeMixer(module) if is_gated_delta(module) else module
