"""The drafter's network. Attributes are named as the checkpoint's tensors."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from ..kernels.choice import Kernels
from .config import DrafterConfig
from .context import ContextCache
from .layer import Layer
from .packing import PackedBlocks, split_rows
from .selector import Lattice, Selector, independent_scores


class Drafter(nn.Module):
    """The drafter's network.

    Holds no sequence's state. The embedding, and as a rule the head, are the target's.
    """

    def __init__(self, config: DrafterConfig) -> None:
        super().__init__()
        self.config = config
        feature_width = len(config.target_layer_ids) * config.hidden_size
        self.fc = nn.Linear(feature_width, config.hidden_size, bias=False)
        self.hidden_norm = nn.RMSNorm(config.hidden_size, eps=config.rms_norm_eps)
        self.layers = [Layer(config, index) for index in range(len(config.windows))]
        self.norm = nn.RMSNorm(config.hidden_size, eps=config.rms_norm_eps)
        if config.selector_rank:
            self.candidate_selector = Selector(config)
        if config.draft_vocab_size:
            self.lm_head = nn.Linear(config.hidden_size, config.draft_vocab_size, bias=False)
            self.d2t = mx.zeros(config.draft_vocab_size, mx.int64)  # target id minus draft id

    def block_ids(self, anchor: int, drafts: int) -> list[int]:
        return [anchor] + [self.config.mask_token_id] * (drafts - self.config.sample_from_anchor)

    def __call__(
        self,
        blocks: mx.array,
        lengths: Sequence[int],
        features: Sequence[mx.array],
        contexts: Sequence[ContextCache],
        kernels: Kernels,
    ) -> mx.array:
        """Adds each sequence's `features` to its context, and runs the block that follows them.

        `blocks` is the embedded blocks end to end. Gives `[all drafts, hidden]`, in that order.
        """
        new_rows = list(map(len, features))
        packed = PackedBlocks(
            lengths,
            depths=mx.array([depth for length in lengths for depth in range(length)], mx.int32),
            new_contexts=split_rows(self._project(mx.concatenate(list(features))), new_rows),
            positions=[context.position for context in contexts],
        )
        x = blocks.astype(self.dtype)
        for index, layer in enumerate(self.layers):
            mx.async_eval(x, packed.new_contexts)  # or the device idles until all are built
            x = layer(x, packed, [context.layers[index] for context in contexts], kernels)
        for context, rows in zip(contexts, new_rows, strict=True):
            context.position += rows
        if not self.config.sample_from_anchor:
            x = mx.concatenate([block[1:] for block in split_rows(x, lengths)])
        return self.norm(x)

    def lattice(
        self,
        hidden: mx.array,
        target_head: Callable[[mx.array], mx.array],
        anchors: Sequence[int],
        drafts: Sequence[int],
        kernels: Kernels,
    ) -> Lattice:
        """The lattices of several blocks, end to end: each has an anchor and a number of drafts."""
        config = self.config
        head = self.lm_head if config.draft_vocab_size else target_head
        logits, candidates = kernels.top_k(head(hidden), config.selector_top_k)
        if config.draft_vocab_size:
            candidates = (candidates + self.d2t[candidates]).astype(mx.uint32)
        if not config.selector_rank:
            return Lattice(candidates, independent_scores(logits, config))
        scores = self.candidate_selector(hidden, logits, candidates, anchors, drafts, kernels)
        return Lattice(candidates, scores)

    def read(self, features: mx.array, context: ContextCache, upcoming: int = 0) -> None:
        """Adds `features`, `[rows, taps * hidden]`; `upcoming` more precede the next block."""
        features = context.skip_unseen(features, upcoming)
        if len(features) == 0:
            return
        new_context = self._project(features)
        for layer, cache in zip(self.layers, context.layers, strict=True):
            cache.append(*layer.self_attn.keys_and_values(new_context, context.position))
        context.position += len(features)

    def _project(self, features: mx.array) -> mx.array:
        return self.hidden_norm(self.fc(features.astype(self.dtype)))

    @property
    def dtype(self) -> mx.Dtype:
        return self.norm.weight.dtype

    @property
    def context_layout(self) -> list[Any]:
        """A context's features, windows and positions, as JSON can hold them."""
        config, rope = self.config, self.config.rope
        return [config.target_layer_ids, config.windows, rope.kind, rope.theta, rope.factor]

    def fuse(self) -> None:
        for layer in self.layers:
            layer.mlp.fuse()

    def set_dtype(self, *args: Any, **kwargs: Any) -> None:
        super().set_dtype(*args, **kwargs)
        self.fuse()

    def computing_in(self, dtype: mx.Dtype) -> "Drafter":
        """This drafter, or a cast copy that shares its packed weights."""
        if dtype == self.dtype:
            return self
        cast = copy.deepcopy(self)
        cast.set_dtype(dtype)
        mx.eval(cast.parameters())
        return cast


def drafter_dtype(dtype: mx.Dtype) -> mx.Dtype:
    """The drafter's precision beside a target of `dtype`: float32, or else bfloat16. In float16 it
    overflows, and then nothing is accepted."""
    return mx.float32 if dtype == mx.float32 else mx.bfloat16
