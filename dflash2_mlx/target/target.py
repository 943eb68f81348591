"""The two passes over the target: reading a prompt's chunk, and verifying blocks."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import accumulate
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn

from .caches.cache import TargetCache
from .caches.recurrent import is_gated_delta, replayed_projections
from .packing import Layout, PackedCache, packed
from .parts import find_parts
from .probe import Verdicts, probe
from .tree import Kept, Tree
from .tree_attention import TreeRope, rotates_by_position
from .tree_mixer import TreeMixer
from .view import RecordingView, Tape

# A packed pass takes long to build, so the device is started after this many layers each time.
_LAYERS_PER_START = 4


@dataclass(frozen=True)
class Verified:
    logits: mx.array  # [rows, vocab]; each row is for the token after its own
    features: mx.array  # [rows, taps * hidden]
    # Call once, before the cache's next pass, with the rows of one path from the root.
    keep: Callable[[Sequence[int]], None]


class _Rows(NamedTuple):
    """One sequence's part in a pass."""

    cache: TargetCache
    tokens: mx.array
    tree: Tree | None  # None for a chain
    given: list[Any]  # what the model gets in place of the cache's entries
    saved: list[Any]  # the cache before the pass


class Target:
    """A model, with its passes and the probe's verdicts. The model itself is never changed."""

    def __init__(self, model: nn.Module, layer_ids: Sequence[int] = ()) -> None:
        """The outputs of the layers `layer_ids` are the features."""
        self.model, self.parts = model, find_parts(model)
        self._layer_ids = tuple(layer_ids)

    @cached_property
    def verdicts(self) -> Verdicts:
        return probe(self)

    def read(self, cache: TargetCache, tokens: mx.array) -> mx.array:
        """Keeps every row and returns its features. The head never runs."""
        rows = _Rows(cache, tokens, None, cache.entries, cache.save())
        _, tape = self._run(self._reading, [rows])
        cache.quantize_when_due()
        return self._features(tape, len(tokens))

    def verify(
        self, blocks: Sequence[tuple[TargetCache, mx.array, Sequence[int] | None]]
    ) -> list[Verified]:
        """One pass over each sequence's cache, tokens and parents.

        `parents[i]` is the earlier row that row i continues, or -1 for row 0; None is a chain.
        A tree has at most 64 rows. Trees, and more than one block, need the probe's verdict.
        """
        batch = [_rows_of(*block) for block in blocks]
        if len(batch) > 1:
            view, start_at = self._packing, self._packed_starts
        else:
            view, start_at = self._branching if batch[0].tree else self._chaining, self._layer_ids
        # After a wait the device is idle while the graph is built. Plain steps are pipelined.
        is_plain = all(len(rows.tokens) == 1 for rows in batch)
        logits, tape = self._run(view, batch, () if is_plain else start_at)

        layout, features = _layout_of(batch), self._features(tape, len(logits))
        keeps = map(partial(self._keeper, tape), batch, [0, *layout.bounds])
        return list(map(Verified, layout.split(logits), layout.split(features), keeps))

    def _run(
        self, view: RecordingView, batch: list[_Rows], start_at: Collection[int] = ()
    ) -> tuple[mx.array, Tape]:
        tokens, given = batch[0].tokens, batch[0].given
        if len(batch) > 1:
            tokens, layout = mx.concatenate([rows.tokens for rows in batch]), _layout_of(batch)
            by_layer = zip(*(rows.given for rows in batch), strict=True)
            given = [PackedCache(layout, list(entries)) for entries in by_layer]
        try:
            return view(tokens, given, start_at)
        except BaseException:  # Ctrl-C must not leave some layers ahead of the others
            for rows in batch:
                rows.cache.restore(rows.saved)
            raise

    def _keeper(self, tape: Tape, rows: _Rows, start: int) -> Callable[[Sequence[int]], None]:
        cache, tokens, tree, given, saved = rows
        if len(tokens) == 1:
            saved = []  # the row is always kept, and a snapshot would stop its write in place

        def keep(path: Sequence[int]) -> None:
            kept = Kept(path, len(tokens), start)
            if not path or kept.dropped < 0 or (not tree.is_path(path) if tree else kept.moved):
                raise ValueError(f"rows {list(path)} are not a path from the root")
            if kept.dropped and cache.drops_rows:
                cache.keep(given, saved, tape, kept)
            elif kept.dropped:
                cache.restore(saved)
                self._reading(tokens[: kept.count], cache.for_block())
            cache.quantize_when_due()

        return keep

    def _features(self, tape: Tape, rows: int) -> mx.array:
        if not self._layer_ids:
            return mx.zeros((rows, 0))
        return mx.concatenate([tape[index].output for index in self._layer_ids], -1).squeeze(0)

    @cached_property
    def _reading(self) -> RecordingView:
        # It records nothing for `keep`, which would hold gigabytes through a long chunk.
        return RecordingView(self.model, self._layers(self._layer_ids))

    @cached_property
    def _chaining(self) -> RecordingView:
        return RecordingView(self.model, self._recorded(self._layer_ids))

    @cached_property
    def _branching(self) -> RecordingView:
        return RecordingView(self.model, self._recorded(self._layer_ids), _for_trees)

    @cached_property
    def _packing(self) -> RecordingView:
        recorded = self._recorded({*self._layer_ids, *self._packed_starts})
        return RecordingView(self.model, recorded, partial(packed, for_trees=_for_trees))

    @property
    def _packed_starts(self) -> Collection[int]:
        return range(0, self.parts.layers, _LAYERS_PER_START)

    def _layers(self, indices: Collection[int]) -> dict[Any, nn.Module]:
        return {index: self.model.layers[index] for index in indices}

    def _recorded(self, indices: Collection[int]) -> dict[Any, nn.Module]:
        return self._layers(indices) | replayed_projections(self.model)


def _rows_of(cache: TargetCache, tokens: mx.array, parents: Sequence[int] | None) -> _Rows:
    if parents is None or list(parents) == list(range(-1, len(tokens) - 1)):
        return _Rows(cache, tokens, None, cache.for_block(), cache.save())  # needs no mask array
    if len(parents) != len(tokens):
        raise ValueError(f"{len(tokens)} rows need as many parents, not {len(parents)}")
    tree = Tree(parents)
    return _Rows(cache, tokens, tree, cache.for_tree(tree), cache.save())


def _layout_of(batch: list[_Rows]) -> Layout:
    counts = [len(rows.tokens) for rows in batch]
    return Layout(counts, list(accumulate(counts[:-1])), [rows.tree is not None for rows in batch])


def _for_trees(module: Any) -> Any:
    if rotates_by_position(module):
        return TreeRope(module)
    return TreeMixer(module) if is_gated_delta(module) else module
