"""From a block's rows to the scores of its lattice: DFlash 2's selector, DSpark's Markov head."""

from collections.abc import Callable, Sequence

import mlx.core as mx
import mlx.nn as nn

from ..kernels.choice import Kernels
from ..kernels.pair_scores import NO_ANCHOR
from .config import DrafterConfig
from .lattice import Draw, Lattice, StartDevice, draw_chains, split_rows


class Selector(nn.Module):
    def __init__(self, config: DrafterConfig) -> None:
        super().__init__()
        assert config.vocab_size is not None
        self.config = config
        self.hidden_projection = nn.Linear(config.hidden_size, config.selector_rank, bias=False)
        # Never quantized in memory: a cycle reads only the candidates' rows.
        self.predecessor_codebook = mx.zeros((config.vocab_size, config.selector_rank))
        self.successor_codebook = mx.zeros((config.vocab_size, config.selector_rank))

    def __call__(
        self,
        hidden: mx.array,
        logits: mx.array,
        candidates: mx.array,
        anchors: Sequence[int],
        drafts: Sequence[int],
        kernels: Kernels,
    ) -> mx.array:
        """The lattice's scores. `logits` are the bare head's, for the candidates alone."""
        by_row = []
        for anchor, count in zip(anchors, drafts, strict=True):
            by_row += [anchor] + [NO_ANCHOR] * (count - 1)
        return kernels.pair_scores(
            logits,
            candidates,
            mx.array(by_row, mx.int32),
            self.hidden_projection(hidden),
            self.predecessor_codebook,
            self.successor_codebook,
            mx.array([self.config.output_multiplier]),
            mx.array([self.config.final_logit_softcapping]),
        )


def independent_scores(logits: mx.array, config: DrafterConfig) -> mx.array:
    """DFlash 1's lattice: a candidate scores the same after every predecessor."""
    return mx.repeat(scaled(logits, config)[:, None], logits.shape[1], axis=1)


def scaled(logits: mx.array, config: DrafterConfig) -> mx.array:
    """The bare head's logits, after the config's multiplier and soft cap."""
    logits = logits * config.output_multiplier
    if (cap := config.final_logit_softcapping) > 0:
        logits = cap * mx.tanh(logits / cap)
    return logits


class MarkovHead(nn.Module):
    def __init__(self, config: DrafterConfig) -> None:
        super().__init__()
        assert config.vocab_size is not None
        self.top_k = config.selector_top_k
        drafted = config.draft_vocab_size or config.vocab_size
        self.markov_w1 = nn.Embedding(config.vocab_size, config.markov_rank)  # by the target's ids
        self.markov_w2 = nn.Embedding(drafted, config.markov_rank)  # by the drafter's

    def __call__(self, logits: mx.array, previous: mx.array) -> mx.array:
        """The scores of the whole vocabulary, for rows that follow the tokens `previous`."""
        return logits + self.markov_w2.as_linear(self.markov_w1(previous))

    def lattices(
        self,
        logits: mx.array,
        target_ids: Callable[[mx.array], mx.array],
        anchors: Sequence[int],
        depths: Sequence[int],
        draws: Sequence[Draw | None],
        kernels: Kernels,
        start_device: StartDevice,
    ) -> list[Lattice]:
        """Walks each block over the whole vocabulary, and gives the lattice around that walk.

        `logits` is `[all drafts, vocab]` in float32, with the blocks end to end.
        """
        blocks = split_rows(logits, depths)
        drafted_ids: list[list[mx.array]] = [[] for _ in depths]

        def step(depth: int, live: list[int], previous: mx.array) -> tuple[mx.array, mx.array]:
            unbiased = mx.concatenate([blocks[index][depth : depth + 1] for index in live])
            scores = self(unbiased, previous)
            _, ids = kernels.top_k(_merit(scores, unbiased), self.top_k)
            for index, own in zip(live, split_rows(ids, [1] * len(live)), strict=True):
                drafted_ids[index].append(own)
            return mx.take_along_axis(scores, ids, axis=-1), target_ids(ids)

        chains = draw_chains(step, anchors, depths, draws, start_device)
        return list(map(self._with_branches, chains, map(mx.concatenate, drafted_ids)))

    def _with_branches(self, chain: Lattice, drafted_ids: mx.array) -> Lattice:
        """Scores each row after all the candidates before it, and not only the one walked."""
        if len(drafted_ids) == 1:
            return chain
        assert chain.stem is not None
        before = self.markov_w1(chain.candidates[:-1]).astype(mx.float32)  # [rows - 1, k, rank]
        # As a difference, so that the walk's own scores stay the same to the last bit.
        change = before - mx.take_along_axis(before, chain.stem[:-1, None, None], axis=1)
        bias = change @ self.markov_w2(drafted_ids[1:]).astype(mx.float32).swapaxes(1, 2)
        scores = chain.scores + mx.pad(bias, [(1, 0), (0, 0), (0, 0)])
        return Lattice(chain.candidates, scores, chain.noise)


def _merit(scores: mx.array, unbiased: mx.array) -> mx.array:
    """Ranks the tokens of a row. The best score comes first; then those that are likely after the
    walk's last draft, or with no bias, which stands for a tree's other branches."""
    either = mx.maximum(nn.log_softmax(scores), nn.log_softmax(unbiased))
    return mx.where(scores == scores.max(axis=-1, keepdims=True), 1.0, either)
