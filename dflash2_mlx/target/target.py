"""The two passes over the target: reading a prompt's chunk, and verifying blocks."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import accumulate
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn

from .caches.cache import TargetCache
from .caches.recurrent import is_gated_delta
from .delta_mixer import DeltaMixer
from .image_rows import ImageRows, shifted
from .packing import Layout, PackedCache, packed
from .parts import find_parts
from .probe import Verdicts, probe
from .routed_attention import routed
from .tree import Kept, Tree
from .tree_attention import TreeRope, rotates_by_position
from .view import RecordingView, Tape

# After a wait the device idles while a graph is built. So it is started after the first layer, the
# second, and then after this many each time.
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

    def read(
        self, cache: TargetCache, tokens: mx.array, images: ImageRows | None = None
    ) -> mx.array:
        """Keeps every row and returns its features. The head never runs."""
        view = self._reading
        if images:
            adapt = partial(images.stand_in, self.parts.embed)
            view = RecordingView(self.model, self._layers(self._layer_ids), adapt)
        with _restored_on_failure([_Rows(cache, tokens, None, cache.entries, cache.save())]):
            _, tape = view(tokens, cache.entries)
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
        is_plain = all(len(rows.tokens) == 1 for rows in batch)
        start_at = () if is_plain else self._starts  # plain steps are pipelined instead
        if len(batch) > 1:
            return self._verify_packed(batch, start_at)
        (rows,) = batch
        with _restored_on_failure(batch):
            view = self._branching if rows.tree else self._chaining
            logits, tape = view(rows.tokens, shifted(rows.given, rows.cache.shift), start_at)
        return [Verified(logits, self._features(tape, len(logits)), self._keeper(rows))]

    def _verify_packed(self, batch: list[_Rows], start_at: Collection[int]) -> list[Verified]:
        layout, tokens = _layout_of(batch), mx.concatenate([rows.tokens for rows in batch])
        by_layer = zip(*(shifted(rows.given, rows.cache.shift) for rows in batch), strict=True)
        given = [PackedCache(layout, list(entries)) for entries in by_layer]
        with _restored_on_failure(batch):
            logits, tape = self._packing(tokens, given, start_at)
        features = layout.split(self._features(tape, len(tokens)))
        return list(map(Verified, layout.split(logits), features, map(self._keeper, batch)))

    def _keeper(self, rows: _Rows) -> Callable[[Sequence[int]], None]:
        cache, tokens, tree, given, saved = rows
        if len(tokens) == 1 or cache.drops_rows:
            saved = []  # not needed, and a snapshot would stop a write in place

        def keep(path: Sequence[int]) -> None:
            kept = Kept(path, len(tokens))
            if not path or kept.dropped < 0 or (not tree.is_path(path) if tree else kept.moved):
                raise ValueError(f"rows {list(path)} are not a path from the root")
            if len(tokens) > 1 and cache.drops_rows:
                cache.keep(given, kept)
            elif kept.dropped:
                cache.restore(saved)
                self._reading(
                    tokens[: kept.count], shifted(cache.for_chain(kept.count), cache.shift)
                )
            cache.quantize_when_due()

        return keep

    def _features(self, tape: Tape, rows: int) -> mx.array:
        if not self._layer_ids:
            return mx.zeros((rows, 0))
        return mx.concatenate([tape[index] for index in self._layer_ids], -1).squeeze(0)

    @cached_property
    def _reading(self) -> RecordingView:
        return RecordingView(self.model, self._layers(self._layer_ids))

    @cached_property
    def _chaining(self) -> RecordingView:
        return RecordingView(self.model, self._verifying_layers, _for_chains)

    @cached_property
    def _branching(self) -> RecordingView:
        return RecordingView(self.model, self._verifying_layers, _for_trees)

    @cached_property
    def _packing(self) -> RecordingView:
        adapt = partial(packed, for_chains=_for_chains, for_trees=_for_trees)
        return RecordingView(self.model, self._verifying_layers, adapt)

    @cached_property
    def _starts(self) -> Collection[int]:
        return {0, *range(1, self.parts.layers - 1, _LAYERS_PER_START)}

    @property
    def _verifying_layers(self) -> dict[Any, nn.Module]:
        return self._layers({*self._layer_ids, *self._starts})

    def _layers(self, indices: Collection[int]) -> dict[Any, nn.Module]:
        return {index: self.model.layers[index] for index in indices}


def _rows_of(cache: TargetCache, tokens: mx.array, parents: Sequence[int] | None) -> _Rows:
    if parents is None or list(parents) == list(range(-1, len(tokens) - 1)):
        # A chain needs no mask array.
        return _Rows(cache, tokens, None, cache.for_chain(len(tokens)), cache.save())
    if len(parents) != len(tokens):
        raise ValueError(f"{len(tokens)} rows need as many parents, not {len(parents)}")
    tree = Tree(parents)
    return _Rows(cache, tokens, tree, cache.for_tree(tree), cache.save())


def _layout_of(batch: list[_Rows]) -> Layout:
    counts, positions = [len(rows.tokens) for rows in batch], []
    for rows, count in zip(batch, counts, strict=True):
        start = rows.cache.length + rows.cache.shift
        positions += [start + depth for depth in (rows.tree.depths if rows.tree else range(count))]
    branches = [rows.tree is not None for rows in batch]
    return Layout(counts, list(accumulate(counts[:-1])), branches, mx.array(positions))


@contextmanager
def _restored_on_failure(batch: list[_Rows]) -> Iterator[None]:
    try:
        yield
    except BaseException:  # Ctrl-C must not leave some layers ahead of the others
        for rows in batch:
            rows.cache.restore(rows.saved)
        raise


def _for_chains(module: Any) -> Any:
    return DeltaMixer(module) if is_gated_delta(module) else routed(module)


def _for_trees(module: Any) -> Any:
    return TreeRope(module) if rotates_by_position(module) else _for_chains(module)
