"""The user's model, with its caches, its chosen kernels and its passes.

Callers hold only handles, and pass only numbers, tokens and options. So nothing outside this
package can reach into a cache, and another process could replay the calls.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from itertools import accumulate, count
from typing import Any, NamedTuple, NewType

import mlx.core as mx
import mlx.nn as nn

from ..errors import DFlashError
from ..kernels.choice import TargetKernels
from ..kernels.forest import Forest, chain_of, in_forests
from ..kernels.sight import Sight
from ..system.memory import array_bytes
from .attention import PackedKV
from .block import CacheId, Rows, Verified
from .caches import CacheFacts, Caches
from .exact_check import exact_fault
from .image_rows import ImageRows
from .options import CacheOptions
from .pacing import Pacer
from .parts import find_parts
from .probe import Verdicts, probe
from .products import ExactProducts
from .reading import Chunk, Reader
from .rows import Kept, Layout, PackedCache, PassPart, Tree
from .share import Relay, Tape, alone, share_of
from .views import Views

SnapshotId = NewType("SnapshotId", int)  # a state that a sequence's caches can go back to


class _OpenPass(NamedTuple):
    """A sequence's part in a pass whose rows have yet to be kept."""

    rows: Rows
    part: PassPart
    given: list[Any]  # what the layers got in place of the caches
    before: list[Any]  # the caches before the pass; empty once that is not needed


class Target:
    """A model and all the state of its sequences. The model itself is never changed.

    A sequence's caches take a prompt by `read`. After that, each `verify` is followed by one `keep`
    or `undo`. Whoever gets a handle must `free` it.

    The model may be one rank's share. Then all ranks make the same calls in the same order, and
    only rank 0's logits and features mean anything. Each pass is started before its call returns.
    `verdicts` and `exact_fault` wait for all ranks, and each calls `meanwhile` equally often.
    """

    def __init__(
        self, model: nn.Module, layer_ids: Sequence[int] = (), kernels: TargetKernels | None = None
    ) -> None:
        """The outputs of the layers `layer_ids` are the features."""
        self.model, self.parts = model, find_parts(model)
        self.kernels = kernels or TargetKernels.chosen_at_first_use()
        self._layer_ids, self._share = tuple(layer_ids), share_of(model)
        self._views = self._views_of(alone(model), exact=False)
        self._handles = count()
        self._caches: dict[CacheId, Caches] = {}
        self._snapshots: dict[SnapshotId, list[Any]] = {}
        self._open: dict[CacheId, _OpenPass] = {}
        self._prepared_for: set[CacheOptions] = set()
        self._exact_faults: dict[CacheOptions, str | None] = {}

    @cached_property
    def verdicts(self) -> Verdicts:
        if not self._share:
            return probe(self, self._layer_ids)
        own = self._alone.verdicts
        return own.among([Verdicts(*each) for each in self._share.gathered(own)])

    def exact_fault(self, options: CacheOptions) -> str | None:
        """Why passes on such caches cannot be exact on this device, or None if they can."""
        if options not in self._exact_faults:
            faults = self._of_all_ranks(exact_fault(self._alone, options))
            self._exact_faults[options] = next(filter(None, faults), None)
        return self._exact_faults[options]

    @cached_property
    def exact_products(self) -> ExactProducts:
        return self._alone.exact_products if self._share else ExactProducts(self.model)

    @cached_property
    def _least_exact_rows(self) -> int:
        return max(self._of_all_ranks(self.exact_products.least_rows))

    @cached_property
    def _exact_views(self) -> Views:
        return self._views_of(self.exact_products.model, exact=True)

    @cached_property
    def reader(self) -> Reader:
        """Making it checks and times the ways to read a prompt."""
        # An exact prompt's chunks have fixed sizes, so even a ring adds them up in a fixed order.
        return Reader(self._joined(alone(self.model), exact=False), self.parts.embed)

    # Ranks.

    @property
    def _alone(self) -> "Target":
        """The target for checks and timings, in which no other rank takes part."""
        return self._on_lone_share if self._share else self

    @cached_property
    def _on_lone_share(self) -> "Target":
        return Target(alone(self.model), self._layer_ids, self.kernels)

    def _of_all_ranks(self, value: Any) -> list[Any]:
        return self._share.gathered(value) if self._share else [value]

    def _joined(self, view: nn.Module, exact: bool) -> nn.Module:
        return self._share.joined(view, exact) if self._share else view

    def _relay(self, is_prompt: bool) -> Relay:
        return self._share.relay(self._layer_ids, is_prompt) if self._share else {}

    def _views_of(self, view: nn.Module, exact: bool) -> Views:
        relay = self._relay(is_prompt=False)
        return Views(self._joined(view, exact), self._layer_ids, self.kernels, exact, relay)

    # Caches.

    def new(self, options: CacheOptions, prompt_cache: list | None = None) -> CacheId:
        """Empty caches, or a caller's own, which are then updated in place."""
        if self._share and prompt_cache is not None:
            raise DFlashError("prompt_cache cannot hold the other ranks' caches. Drop it.")
        caches = Caches(self.model, options, prompt_cache)
        self.prepare_for(options)
        return self._hold(caches)

    def prepare_for(self, options: CacheOptions) -> None:
        """Checks and times attention over a quantized KV, so that no reply stops for that midway.

        The layers ask for their ways while a pass is built, and this one never runs.
        """
        if not options.kv_bits or options in self._prepared_for:
            return
        caches = Caches(self.model, replace(options, quantized_kv_start=0), None)
        caches.quantize_when_due()
        self._alone.verify([Rows(cache := self._alone._hold(caches), mx.array([0]))])
        self._alone.free(cache)
        self._prepared_for.add(options)

    def facts(self, cache: CacheId) -> CacheFacts:
        return self._caches[cache].facts

    def drops_rows(self, cache: CacheId) -> bool:
        """Whether refused rows can be dropped. If not, `keep` takes a second pass."""
        return self._caches[cache].drops_rows

    def save(self, cache: CacheId) -> SnapshotId:
        """A snapshot. It shares the caches' attention KV, so it holds while they extend it."""
        self._snapshots[handle := SnapshotId(next(self._handles))] = self._caches[cache].save()
        return handle

    def restore(self, cache: CacheId, snapshot: SnapshotId) -> None:
        self._open.pop(cache, None)
        self._caches[cache].restore(self._snapshots[snapshot])

    def fork(self, cache: CacheId, snapshot: SnapshotId) -> CacheId:
        """New caches that stand at the snapshot. `cache` stays as it is, even inside a pass."""
        return self._hold(self._caches[cache].fork(self._snapshots[snapshot]))

    def free(self, handle: Any) -> None:
        """Lets go of caches or of a snapshot. Any thread may call it."""
        for held in (self._open, self._caches, self._snapshots):
            held.pop(handle, None)

    def nbytes(self, handle: Any) -> int:
        """The memory of caches, or what a snapshot holds beside their attention KV."""
        if handle in self._snapshots:
            return array_bytes(self._snapshots[handle])
        return array_bytes(self._caches[handle].arrays)

    def dump(self, cache: CacheId, snapshot: SnapshotId) -> list[Any]:
        """All that the caches held at the snapshot, for the disk. No array is copied."""
        return self._caches[cache].fork(self._snapshots[snapshot]).dump()

    def load(self, cache: CacheId, dump: list[Any]) -> None:
        """Takes empty caches to where those with that dump stood."""
        self._caches[cache].load(dump)

    def prompt_cache(self, cache: CacheId) -> list[Any]:
        """The caches in mlx-lm's form, to be handed to a caller."""
        return self._caches[cache].entries

    def reserve(self, cache: CacheId, length: int) -> None:
        """Gives the KV its own buffers for `length` rows, so that no chunk has to copy them."""
        self._caches[cache].reserve(length, self.reader.shaped_entries)

    def settle(self, cache: CacheId) -> None:
        """Waits until the caches are computed, which leaves no lazy graph on them."""
        self._caches[cache].shed_rows()
        mx.eval(self._caches[cache].arrays)

    def start_recurrent_states(self, caches: Iterable[CacheId]) -> None:
        """Starts the device on what `keep` left to compute, ahead of the next pass.

        A KV buffer is not named: `async_eval` holds what it is given, and MLX copies a held buffer
        to write to it.
        """
        mx.async_eval([self._caches[cache].recurrent_states for cache in caches])

    def fill_with_noise(self, cache: CacheId, length: int) -> None:
        """Takes empty caches to `length` tokens at once, for timing passes at a long context."""
        self.read(cache, mx.array([0]))  # gives each its shape, and recurrent layers their state
        self._caches[cache].fill_with_noise(length)
        self.settle(cache)

    # Passes.

    def read(
        self,
        cache: CacheId,
        tokens: mx.array,
        images: ImageRows | None = None,
        chunk: Chunk | None = None,
        meanwhile: Callable[[], None] = lambda: None,
    ) -> mx.array:
        """Reads a chunk of a prompt, keeps every row and gives its features. No head runs.

        `meanwhile` is called after each layer, and may run passes on other caches.
        """
        caches = self._caches[cache]
        pacer = Pacer(caches.entries, self._layer_ids, meanwhile, relay=self._relay(is_prompt=True))
        with _restored_on_failure([(caches, caches.save())]):
            self.reader.read(tokens, caches.entries, chunk or Chunk(len(tokens)), images, pacer)
        caches.quantize_when_due()
        return self._features(pacer.tape, len(tokens))

    def verify(
        self, blocks: Sequence[Rows], starts_early: bool = False, verdicts: Verdicts | None = None
    ) -> list[Verified]:
        """Builds one pass over the rows of one sequence or of several.

        A tree has at most 64 rows. Trees, and several sequences, need the probe's verdict; the
        probe itself gives the `verdicts` that it is trying. With `starts_early`, the device starts
        on the first layers while the rest are built.
        """
        counts, views = [len(rows.tokens) for rows in blocks], self._views
        if any(rows.exact for rows in blocks):
            views, spare = self._exact_views, self._least_exact_rows - sum(counts)
            blocks = [*blocks[:-1], blocks[-1].lengthened(spare)]
        passes = list(map(self._opened, blocks, self._parts_of(blocks)))
        start_at = views.starts if starts_early else ()
        with _restored_on_failure([(self._caches[p.rows.cache], p.before) for p in passes]):
            if len(passes) == 1:
                logits, tape = self._verify_one(views, passes[0], start_at)
            else:
                logits, tape = self._verify_several(views, passes, start_at, verdicts)
        for each in passes:
            each.part.sight.forget()
            self._open[each.rows.cache] = (
                each if self._may_go_back(each) else each._replace(before=[])
            )
        return _shared_out(logits, self._features(tape, len(logits)), counts)

    def keep(self, paths: Mapping[CacheId, Sequence[int]]) -> None:
        """Keeps these rows of each sequence's last pass, one path from its root, and drops the
        others. Sequences that shared a pass share this work too."""
        for cache, path in paths.items():
            if not self._open[cache].part.has_path(path):
                raise ValueError(f"rows {list(path)} are not a path from the root")
        alike: dict[tuple[Forest, object], list[_OpenPass]] = defaultdict(list)
        for cache, path in paths.items():
            caches, opened = self._caches[cache], self._open.pop(cache)
            if caches.drops_rows and not opened.part.is_lone_step:
                alike[opened.part.sight.forest, caches.kinds].append(opened)
            elif len(path) < len(opened.rows.tokens):
                caches.restore(opened.before)
                self._views.reading(opened.rows.tokens[: len(path)], caches.for_pass(opened.part))
        for (forest, _), passes in alike.items():
            kept = Kept(forest, {each.part.place: paths[each.rows.cache] for each in passes})
            together = [self._caches[each.rows.cache] for each in passes]
            Caches.keep(together, [each.given for each in passes], kept)
        for cache in paths:
            self._caches[cache].quantize_when_due()

    def undo(self, cache: CacheId) -> None:
        """Drops every row of the last pass, which must have had `may_undo`."""
        self._caches[cache].restore(self._open.pop(cache).before)

    def _hold(self, caches: Caches) -> CacheId:
        self._caches[handle := CacheId(next(self._handles))] = caches
        return handle

    def _parts_of(self, blocks: Sequence[Rows]) -> Iterator[PassPart]:
        exact = any(rows.exact for rows in blocks)
        is_lone_step = len(blocks) == 1 and len(blocks[0].tokens) == 1
        for together in in_forests(blocks):
            forest = Forest([rows.parents or chain_of(len(rows.tokens)) for rows in together])
            sight = Sight(forest, [self._caches[rows.cache].length for rows in together])
            for place, rows in enumerate(together):
                yield PassPart(sight, place, _tree_of(rows), rows.shift, is_lone_step, exact)

    def _opened(self, rows: Rows, part: PassPart) -> _OpenPass:
        caches = self._caches[rows.cache]
        return _OpenPass(rows, part, caches.for_pass(part), caches.save())

    def _may_go_back(self, opened: _OpenPass) -> bool:
        """If not, its snapshot is let go, as that would stop a write in place."""
        is_read_again = len(opened.rows.tokens) > 1 and not self.drops_rows(opened.rows.cache)
        return opened.rows.may_undo or is_read_again

    def _verify_one(
        self, views: Views, opened: _OpenPass, start_at: Collection[int]
    ) -> tuple[mx.array, Tape]:
        view = views.tree if opened.part.tree else views.chain
        return view(opened.rows.tokens, opened.given, start_at)

    def _verify_several(
        self,
        views: Views,
        passes: list[_OpenPass],
        start_at: Collection[int],
        verdicts: Verdicts | None,
    ) -> tuple[mx.array, Tape]:
        view, packed_cache = views.packed_by_replicas, PackedCache
        if (verdicts or self.verdicts).packs_attention:
            view, packed_cache = views.packed, PackedKV
        layout, tokens = self._layout_of(passes), mx.concatenate([p.rows.tokens for p in passes])
        by_layer = zip(*(each.given for each in passes), strict=True)
        return view(tokens, [packed_cache(layout, list(own)) for own in by_layer], start_at)

    def _layout_of(self, passes: list[_OpenPass]) -> Layout:
        counts, positions = [len(each.rows.tokens) for each in passes], []
        for (rows, part, *_), size in zip(passes, counts, strict=True):
            start = part.sight.contexts[part.place] + rows.shift
            positions += [
                start + depth for depth in (part.tree.depths if part.tree else range(size))
            ]
        branches = [each.part.tree is not None for each in passes]
        return Layout(counts, list(accumulate(counts[:-1])), branches, mx.array(positions))

    def _features(self, tape: Tape, rows: int) -> mx.array:
        if not self._layer_ids:
            return mx.zeros((rows, 0))
        return mx.concatenate([tape[index] for index in self._layer_ids], -1).squeeze(0)


def _shared_out(logits: mx.array, features: mx.array, counts: list[int]) -> list[Verified]:
    """Each block's share of a pass. Any rows after theirs only filled it up."""
    *firsts, end = accumulate(counts, initial=0)
    if end < len(logits):
        logits, features = logits[:end], features[:end]
    if len(counts) == 1:
        return [Verified(logits, features)]
    own = (mx.split(x, firsts[1:]) for x in (logits, features))
    return list(map(Verified, *own, [logits] * len(counts), firsts))


def _tree_of(rows: Rows) -> Tree | None:
    """None for a chain, which needs no mask array."""
    count = len(rows.tokens)
    if rows.parents is None or list(rows.parents) == chain_of(count):
        return None
    if len(rows.parents) != count:
        raise ValueError(f"{count} rows need as many parents, not {len(rows.parents)}")
    return Tree(rows.parents)


@contextmanager
def _restored_on_failure(saved: list[tuple[Caches, list[Any]]]) -> Iterator[None]:
    try:
        yield
    except BaseException:  # Ctrl-C must not leave some layers ahead of the others
        for caches, before in saved:
            caches.restore(before)
        raise
