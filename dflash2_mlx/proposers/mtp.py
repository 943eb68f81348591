"""An MTP head as a proposer: a chain of drafts, with each step's runners-up as leaves."""

import copy
from collections.abc import Sequence
from typing import Any, Self, cast

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.cache import KVCache

from ..drafter.lattice import Lattice, StartDevice, draw_chains, split_rows, stay_lazy
from ..drafter.mtp_head import MtpHead
from ..drafter.network import drafter_dtype
from ..errors import DFlashError
from ..kernels.choice import choose_kernels
from ..kernels.examples import Shapes
from ..target.caches import Growing
from ..target.packing import packed
from ..target.parts import TargetParts, find_parts, view_of
from ..target.rows import Layout, PackedCache
from .protocol import MOST_UNREAD, Depths, DraftRequest

_CANDIDATES = 16
# MLX copies a whole KV buffer to write to it while an earlier step still reads it. From about this
# many rows in all, that should take longer than a wait for the earlier step.
_WAIT_FROM_ROWS = 8192


class MtpState:
    """One sequence's rows in the head's cache.

    Row i is made from the target's row i and token i + 1. So after n tokens the cache can hold
    n - 1 rows, and the target's last row waits for the token that follows it.
    """

    def __init__(self, head: MtpHead, target: TargetParts) -> None:
        self.cache = KVCache()
        self._head, self._target = head, target
        self._unread: list[mx.array] = []  # the target's rows past the cache
        self._following: list[int] = []  # the token after each of those but the last

    def observe(self, tokens: list[int], features: mx.array) -> None:
        if len(self._following) >= MOST_UNREAD:
            self.catch_up()
            mx.async_eval(self.arrays)
        self._following += tokens if self._unread else tokens[1:]
        self._unread.append(features)

    def catch_up(self, upcoming: int = 0) -> None:
        if not self._following:
            return
        rows, following = mx.concatenate(self._unread), mx.array(self._following)
        # The output is dropped, so no mask is needed, and MLX stops at the keys and values.
        self._head(self._as_input(rows[:-1]), self._target.embed(following), None, self.cache)
        # Gathered, because a slice would keep a whole chunk alive.
        self._unread, self._following = [rows[mx.array([len(rows) - 1])]], []

    def last_row(self) -> mx.array:
        """The head's input for the anchor, `[1, hidden]`, with all earlier rows in the cache."""
        self.catch_up()
        return self._as_input(self._unread[0])

    def copy(self) -> Self:
        other = copy.copy(self)
        other.cache = copy.deepcopy(self.cache)
        other._unread, other._following = list(self._unread), list(self._following)
        return other

    def dump(self) -> list[Any]:
        if self.cache.keys is None:
            return list(self._unread)
        # Moved on by one, so that each row is stored with the last token that it depends on.
        shift = [(0, 0), (0, 0), (1, 0), (0, 0)]
        rows = (Growing(mx.pad(each, shift)) for each in self.cache.keys_and_values())
        return [*self._unread, *rows]

    def load(self, dump: list[Any] | None, tokens: list[int]) -> None:
        if dump is None:
            return
        self._unread, rows = dump[:1], dump[1:]
        if rows:
            self.cache.state = (*(each[:, :, 1:] for each in rows), rows[0].shape[2] - 1)

    @property
    def arrays(self) -> list[mx.array]:
        buffers = (self.cache.keys, self.cache.values)
        return [*self._unread, *(each for each in buffers if each is not None)]

    def _as_input(self, features: mx.array) -> mx.array:
        norm = self._target.final_norm
        return norm(features) if norm and self._head.config.reads_normed else features


class MtpProposer:
    depths = Depths((1, 2, 3, 4, 6, 8), per_pass=1)
    can_sample = True

    def __init__(self, model: nn.Module, head: MtpHead) -> None:
        """Joins a head to a model, and checks the kernels on this device."""
        parts = find_parts(model)
        if parts.final_norm is None:
            raise DFlashError("An MTP head needs the Qwen model that it was trained with.")
        self.layer_ids = head.config.target_layer_ids
        self._target, self._head = parts, head.computing_in(drafter_dtype(parts.dtype))
        self._packing = view_of(self._head, lambda _, module: packed(module, _same, _same))
        self._top_k = min(_CANDIDATES, parts.vocab_size)
        self.kernels = choose_kernels(
            Shapes(
                rows=self.depths.choices[-1],
                width=parts.hidden_size,
                taps=0,
                group=0,
                rank=0,
                vocab=parts.vocab_size,
                top_k=self._top_k,
                dtype=self._head.dtype,
                logits_dtype=parts.logits_dtype,
            )
        )

    def new_state(self) -> MtpState:
        return MtpState(self._head, self._target)

    def draft(
        self, requests: Sequence[DraftRequest], start_device: StartDevice = stay_lazy
    ) -> list[Lattice]:
        """A lattice for each request, from one pass for each depth."""
        states = [cast(MtpState, request.state) for request in requests]
        hidden = [state.last_row() for state in states]
        lengths = [state.cache.offset for state in states]

        def step(depth: int, live: list[int], previous: mx.array) -> tuple[mx.array, mx.array]:
            caches = [states[index].cache for index in live]
            rows = self._pass(mx.concatenate([hidden[index] for index in live]), previous, caches)
            for index, row in zip(live, split_rows(rows, [1] * len(live)), strict=True):
                hidden[index] = row
            best = self.kernels.top_k(self._target.logits(rows), self._top_k)
            if depth and sum(lengths) >= _WAIT_FROM_ROWS:
                mx.synchronize()  # for the step before, which ran while this one was built
            return best

        _, anchors, depths, draws = zip(*requests, strict=True)
        try:
            return draw_chains(step, anchors, depths, draws, start_device)
        finally:
            # Those rows were guesses. The kept ones are made again, from the target's own.
            for state, length in zip(states, lengths, strict=True):
                state.cache.trim(state.cache.offset - length)

    def _pass(self, hidden: mx.array, tokens: mx.array, caches: list[KVCache]) -> mx.array:
        """One row for each cache, in one pass over the weights."""
        following, count = self._target.embed(tokens), len(caches)
        if count == 1:
            return self._head(hidden, following, None, caches[0])
        positions = mx.array([cache.offset for cache in caches])
        layout = Layout([1] * count, list(range(1, count)), [False] * count, positions)
        together = PackedCache(layout, caches)
        masks = together.make_mask(count, return_array=False, window_size=None)
        return self._packing(hidden, following, masks, together)


def _same(module: Any) -> Any:
    return module
