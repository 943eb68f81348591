"""Inside a greedy cycle with the walk: its time by phase, its drafts by position, and how the
drafter's time grows with the context."""

import time
from collections import defaultdict
from dataclasses import dataclass
from statistics import median
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx_lm.tokenizer_utils import TokenizerWrapper

from dflash2_mlx.decoding.decoder import Decoder
from dflash2_mlx.decoding.sequence import Batch
from dflash2_mlx.decoding.stream import responses
from dflash2_mlx.drafter.model import Drafter
from dflash2_mlx.proposers.protocol import DraftRequest, ProposerState
from dflash2_mlx.sampling.acceptance import Picks, Token
from dflash2_mlx.target.block import Block

from .arms import GREEDY, start
from .prompts import Workload

_CONTEXTS = (400, 4000)
_ROUNDS, _KEPT_ROWS = 15, 3


@dataclass(frozen=True)
class Position:
    """How the draft at one depth fared, as shares of the cycles whose reply reaches that far."""

    accepted: float  # the walk was right up to here
    recall_at_1: float  # the reply's token was the row's best candidate
    recall_at_k: float  # it was among the row's candidates


@dataclass(frozen=True)
class Anatomy:
    block_size: int
    candidates: int
    phase_seconds: dict[str, float]  # medians, with a wait after each phase
    positions: list[Position]


@dataclass(frozen=True)
class _Draft:
    start: int  # the position of its first token
    candidates: list[list[int]]
    accepted: int


class _TimedDecoder(Decoder):
    """The real cycle, with a wait and a look at the clock after each of its phases."""

    def __init__(self, model: nn.Module, drafter: Drafter) -> None:
        super().__init__(model, drafter)
        self.phases: dict[str, list[float]] = defaultdict(list)
        self.drafts: list[_Draft] = []
        self._mark = 0.0

    def step(self, batch: Batch, *args: Any, **kwargs: Any) -> list[list[Token]]:
        self._mark = time.perf_counter()
        return super().step(batch, *args, **kwargs)

    def verify(self, batch: Batch, blocks: list[Block]) -> None:
        self._lap("draft", blocks[0], blocks[0].drafts)
        super().verify(batch, blocks)
        self._lap("verify", blocks[0], blocks[0].logits)

    def commit(
        self,
        batch: Batch,
        blocks: list[Block],
        picks: list[Picks | None],
        following: list[Block] | None,
    ) -> list[list[Token]]:
        (sequence,), (block,) = batch, blocks
        self._lap("accept", block)
        position, emitted = len(sequence.tokens), super().commit(batch, blocks, picks, following)
        sequence.prefix.close_block()
        self.target.settle(sequence.prefix.cache)
        self._lap("commit", block)
        if block.candidates is not None:
            candidates = np.array(block.candidates).tolist()
            self.drafts.append(_Draft(position, candidates, len(block.kept) - 1))
        return emitted

    def _lap(self, phase: str, block: Block, *arrays: object) -> None:
        mx.eval(arrays)
        mx.synchronize()
        began, self._mark = self._mark, time.perf_counter()
        if block.rows > 1:
            self.phases[phase].append(self._mark - began)


def dissect(
    model: nn.Module,
    drafter: Drafter,
    tokenizer: TokenizerWrapper,
    cases: list[Workload],
    block_size: int,
    max_tokens: int,
) -> Anatomy:
    decoder = _TimedDecoder(model, drafter)
    outcomes: dict[int, list[tuple[bool, bool, bool]]] = defaultdict(list)
    for case in cases:
        (sequence,) = start(decoder, tokenizer, case.prompts, max_tokens, GREEDY, block_size)
        list(responses(decoder, sequence, tokenizer))
        while decoder.drafts:
            draft = decoder.drafts.pop(0)
            rows = zip(draft.candidates, sequence.tokens[draft.start :], strict=False)
            for at, (row, token) in enumerate(rows):
                outcomes[at].append((at < draft.accepted, row[0] == token, token in row))
    return Anatomy(
        block_size=block_size,
        candidates=drafter.config.selector_top_k,
        phase_seconds={name: median(seconds) for name, seconds in decoder.phases.items()},
        positions=[Position(*np.mean(rows, axis=0).tolist()) for rows in outcomes.values()],
    )


def draft_seconds(decoder: Decoder, block_size: int) -> dict[int, float]:
    """A draft's median time at each length of context, with the lengths taken in turn.

    Values do not change it, so the features are ones.
    """
    proposer, parts = decoder.proposer, decoder.target.parts
    assert proposer is not None
    width = len(proposer.layer_ids) * parts.hidden_size
    states = [proposer.new_state() for _ in _CONTEXTS]
    for context, state in zip(_CONTEXTS, states, strict=True):
        state.observe([0] * context, mx.ones((context, width), parts.dtype))
        state.catch_up()
        mx.eval(state.arrays)

    def one_draft(state: ProposerState) -> float:
        started = time.perf_counter()
        state.observe([0] * _KEPT_ROWS, mx.ones((_KEPT_ROWS, width), parts.dtype))
        (lattice,) = proposer.draft([DraftRequest(state, 0, block_size - 1)])
        mx.eval(lattice.scores)
        return time.perf_counter() - started

    rounds = [[*map(one_draft, states)] for _ in range(_ROUNDS)]
    return dict(zip(_CONTEXTS, map(median, zip(*rounds, strict=True)), strict=True))
