"""A DFlash or DSpark drafter as a proposer, with the parts that it borrows from its target."""

import copy
from collections.abc import Sequence
from typing import Any, Self, cast

import mlx.core as mx
import mlx.nn as nn

from ..drafter.context import ContextCache
from ..drafter.lattice import Lattice, StartDevice, stay_lazy
from ..drafter.model import Drafter
from ..drafter.network import drafter_dtype
from ..kernels.choice import choose_drafters_attention, choose_kernels
from ..kernels.examples import AttentionShapes, Shapes
from ..target.caches import Growing
from ..target.parts import TargetParts, find_parts
from .protocol import MOST_UNREAD, Depths, DraftRequest


class DFlashState:
    """One sequence's context. Kept rows are as a rule read along with the next block."""

    def __init__(self, drafter: Drafter) -> None:
        self.context = ContextCache(drafter.config.windows)
        self._drafter = drafter
        self._unread: list[mx.array] = []

    def observe(self, tokens: list[int], features: mx.array) -> None:
        if sum(map(len, self._unread)) >= MOST_UNREAD:
            self.catch_up()
            mx.async_eval(self.arrays)
        self._unread.append(features)

    def catch_up(self, upcoming: int = 0) -> None:
        if self._unread:
            self._drafter.read(self.take_unread(), self.context, upcoming)

    def take_unread(self) -> mx.array:
        unread, self._unread = self._unread, []
        return mx.concatenate(unread)

    def copy(self) -> Self:
        other = copy.copy(self)
        other.context, other._unread = copy.deepcopy(self.context), list(self._unread)
        return other

    def dump(self) -> list[Any]:
        layers: list[Any] = []
        for layer in self.context.layers:
            visible = layer.visible()
            layers.append(list(map(Growing, visible)) if layer.reach is None else visible)
        return layers

    def load(self, dump: list[Any] | None, tokens: list[int]) -> None:
        self.context.position = len(tokens)
        if dump is None:
            return
        for layer, buffers in zip(self.context.layers, dump, strict=True):
            layer.buffers, layer.length = buffers, buffers[0].shape[2]

    @property
    def arrays(self) -> list[mx.array]:
        return self.context.arrays


class DFlashProposer:
    def __init__(self, model: nn.Module, drafter: Drafter) -> None:
        """Joins a drafter to a model, and checks the kernels on this device."""
        parts, config = find_parts(model), drafter.config
        self.layer_ids = config.target_layer_ids
        self.depths = Depths.of_block(config.block_size)
        self.can_sample = config.kind != "DFlash 1"
        self.target, self._drafter = parts, drafter.computing_in(drafter_dtype(parts.dtype))
        self.kernels = choose_kernels(_kernel_shapes(self._drafter, parts))
        heads = config.num_attention_heads, config.num_key_value_heads, config.head_dim
        shapes = AttentionShapes(*heads, self._drafter.dtype)
        self._attend = choose_drafters_attention(shapes, config.block_size)

    def new_state(self) -> DFlashState:
        return DFlashState(self._drafter)

    def draft(
        self, requests: Sequence[DraftRequest], start_device: StartDevice = stay_lazy
    ) -> list[Lattice]:
        """A lattice for each request, from one pass.

        Each state must have a row that it has not read yet, as it has after any cycle.
        """
        drafter, target = self._drafter, self.target
        states = [cast(DFlashState, request.state) for request in requests]
        anchors, depths = [each.anchor for each in requests], [each.depth for each in requests]
        blocks, lengths = self.embedded(anchors, depths)
        features = [state.take_unread() for state in states]
        contexts = [state.context for state in states]
        hidden = drafter(
            blocks,
            lengths,
            features,
            contexts,
            self.kernels,
            start_device,
            self._attend,
        )
        draws = [request.draw for request in requests]
        return drafter.lattices(
            hidden, target.logits, anchors, depths, draws, self.kernels, start_device
        )

    def embedded(self, anchors: Sequence[int], depths: Sequence[int]) -> tuple[mx.array, list[int]]:
        """The drafter's input for blocks of that many drafts, end to end, and their lengths."""
        drafter, target = self._drafter, self.target
        ids = list(map(drafter.block_ids, anchors, depths))
        joined = mx.array([token for block in ids for token in block])
        return drafter.embed(joined, target.embed, target.embedding_scale), list(map(len, ids))


def _kernel_shapes(drafter: Drafter, target: TargetParts) -> Shapes:
    config = drafter.config
    head_dtype = drafter.dtype if config.draft_vocab_size else target.logits_dtype
    return Shapes(
        rows=config.block_size,
        width=config.hidden_size,
        taps=config.conv_kernel_size,
        group=config.conv_group_size,
        vocab=config.draft_vocab_size or target.vocab_size,
        top_k=config.selector_top_k,
        rank=config.selector_rank,
        dtype=drafter.dtype,
        logits_dtype=mx.float32 if config.markov_rank else head_dtype,
    )
