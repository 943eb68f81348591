"""The network of DFlash and DSpark. Attributes are named as the checkpoint's tensors."""

from collections.abc import Callable, Sequence
from dataclasses import astuple
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from ..kernels.choice import Kernels
from ..kernels.tree_attention import Way, folded
from .backbone import Blocks, JoinedBlocks, Layer
from .config import DrafterConfig
from .context import ContextCache
from .heads import MarkovHead, Selector, independent_scores, scaled
from .lattice import Draw, Lattice, StartDevice, split_rows, stay_lazy
from .network import DraftNetwork


class Drafter(DraftNetwork):
    """Drafts a whole block in one pass. As a rule its head is the target's."""

    config: DrafterConfig

    def __init__(self, config: DrafterConfig) -> None:
        super().__init__()
        self.config = config
        feature_width = len(config.target_layer_ids) * config.hidden_size
        self.fc = nn.Linear(feature_width, config.hidden_size, bias=False)
        self.hidden_norm = nn.RMSNorm(config.hidden_size, eps=config.rms_norm_eps)
        self.layers = [Layer(config, index) for index in range(len(config.windows))]
        self.norm = nn.RMSNorm(config.hidden_size, eps=config.rms_norm_eps)
        if config.norms_taps:
            self.aux_hidden_norms = [
                nn.RMSNorm(config.hidden_size, eps=config.rms_norm_eps)
                for _ in config.target_layer_ids
            ]
        if config.has_embed_tokens:
            assert config.vocab_size is not None
            self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        if config.has_mask_embedding:
            self.mask_embedding = mx.zeros(config.hidden_size)
        if config.selector_rank:
            self.candidate_selector = Selector(config)
        if config.markov_rank:
            self.markov_head = MarkovHead(config)
        if config.draft_vocab_size:
            self.lm_head = nn.Linear(config.hidden_size, config.draft_vocab_size, bias=False)
            self.d2t = mx.zeros(config.draft_vocab_size, mx.int64)  # target id minus draft id

    def block_ids(self, anchor: int, drafts: int) -> list[int]:
        return [anchor] + [self.config.mask_token_id] * (drafts - self.config.sample_from_anchor)

    def embed(
        self, ids: mx.array, target_embed: Callable[[mx.array], mx.array], target_scale: float
    ) -> mx.array:
        """The blocks' input, `[rows, hidden]`. `target_embed` gives rows without `target_scale`."""
        config = self.config
        rows = self.embed_tokens(ids) if config.has_embed_tokens else target_embed(ids)
        if config.has_mask_embedding:
            is_mask = mx.equal(ids, config.mask_token_id)[:, None]
            rows = mx.where(is_mask, self.mask_embedding, rows.astype(self.dtype))
        scale = config.input_embedding_scale * (target_scale if config.takes_target_scale else 1)
        return rows if scale == 1 else rows.astype(self.dtype) * scale

    def __call__(
        self,
        blocks: mx.array,
        lengths: Sequence[int],
        features: Sequence[mx.array],
        contexts: Sequence[ContextCache],
        kernels: Kernels,
        start_device: StartDevice = stay_lazy,
        attend: Way = folded,
    ) -> mx.array:
        """Adds each sequence's `features` to its context, and runs the block that follows them.

        `blocks` is the embedded blocks end to end. Gives `[all drafts, hidden]`, in that order.
        """
        new_rows = list(map(len, features))
        new_context = self._project(mx.concatenate(list(features)))
        positions = [context.position for context in contexts]
        joined = JoinedBlocks(lengths, new_context, new_rows, positions, attend)
        by_layer = list(zip(*(context.layers for context in contexts), strict=True))
        hidden = self.through_layers(
            blocks, joined, by_layer, kernels, lambda x: start_device(x, new_context)
        )
        for context, rows in zip(contexts, new_rows, strict=True):
            context.position += rows
        return hidden

    def through_layers(
        self,
        embedded: mx.array,
        blocks: Blocks,
        contexts: Sequence[Any],
        kernels: Kernels,
        start_device: StartDevice = stay_lazy,
    ) -> mx.array:
        """`[all drafts, hidden]`. `contexts` has what `blocks` needs for each layer."""
        x = embedded.astype(self.dtype)
        for layer, context in zip(self.layers, contexts, strict=True):
            start_device(x)  # or the device idles until all are built
            x = layer(x, blocks, context, kernels)
        if not self.config.sample_from_anchor:
            anchors = np.cumsum([0, *blocks.lengths[:-1]])
            x = x[mx.array(np.delete(np.arange(len(x)), anchors), mx.uint32)]
        return self.norm(x)

    def bare_logits(
        self, hidden: mx.array, target_head: Callable[[mx.array], mx.array]
    ) -> mx.array:
        return self.lm_head(hidden) if self.config.draft_vocab_size else target_head(hidden)

    def lattices(
        self,
        hidden: mx.array,
        target_head: Callable[[mx.array], mx.array],
        anchors: Sequence[int],
        drafts: Sequence[int],
        draws: Sequence[Draw | None],
        kernels: Kernels,
        start_device: StartDevice = stay_lazy,
    ) -> list[Lattice]:
        """The lattices of several blocks: each has an anchor, a number of drafts and its draw."""
        config = self.config
        logits = self.bare_logits(hidden, target_head)
        if config.markov_rank:
            logits = scaled(logits.astype(mx.float32), config)
            ids = self.target_ids
            return self.markov_head.lattices(
                logits, ids, anchors, drafts, draws, kernels, start_device
            )
        best, candidates = kernels.top_k(logits, config.selector_top_k)
        candidates = self.target_ids(candidates)
        if config.selector_rank:
            scores = self.candidate_selector(hidden, best, candidates, anchors, drafts, kernels)
        else:
            scores = independent_scores(best, config)
        return list(map(Lattice, split_rows(candidates, drafts), split_rows(scores, drafts)))

    def target_ids(self, ids: mx.array) -> mx.array:
        return (ids + self.d2t[ids]).astype(mx.uint32) if self.config.draft_vocab_size else ids

    def read(self, features: mx.array, context: ContextCache, upcoming: int = 0) -> None:
        """Adds `features`, `[rows, taps * hidden]`; `upcoming` more precede the next block."""
        features = context.skip_unseen(features, upcoming)
        if len(features) == 0:
            return
        new_context = self._project(features)
        for layer, cache in zip(self.layers, context.layers, strict=True):
            rows = layer.as_context(new_context)
            cache.append(*layer.self_attn.keys_and_values(rows, context.position))
        context.position += len(features)

    def _project(self, features: mx.array) -> mx.array:
        features = features.astype(self.dtype)
        if self.config.norms_taps:
            norms = self.aux_hidden_norms
            taps = zip(norms, mx.split(features, len(norms), axis=-1), strict=True)
            features = mx.concatenate([norm(tap) for norm, tap in taps], axis=-1)
        return self.hidden_norm(self.fc(features))

    @property
    def context_layout(self) -> list[Any]:
        config = self.config
        *rope, interleaved = astuple(config.rope)
        layout = [config.target_layer_ids, config.windows, config.rms_norm_eps, rope]
        # Saved contexts are found by this list, so it has a further item only where that counts.
        return [*layout, "interleaved"] if interleaved else layout

    @property
    def context_modules(self) -> list[nn.Module]:
        layers = [layer.self_attn for layer in self.layers]
        projections = [each for a in layers for each in (a.k_proj, a.k_norm, a.v_proj)]
        norms = [layer.input_layernorm for layer in self.layers if layer.norms_context]
        return [self.fc, self.hidden_norm, *projections, *norms, *self.get("aux_hidden_norms", [])]

    def is_worth_packing(self, path: str, module: nn.Module) -> bool:
        if path.endswith(".g_proj"):
            return False  # it is tiny, and an error in it scales a whole head
        # Of the Markov head's two tables, only this one is read whole.
        return super().is_worth_packing(path, module) or path == "markov_head.markov_w2"

    def fuse(self) -> None:
        for layer in self.layers:
            layer.mlp.fuse()
