"""Inside a greedy cycle with the walk: its time by phase, and its drafts by position."""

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
from dflash2_mlx.sampling.acceptance import Picks, Token
from dflash2_mlx.target.block import Block

from .arms import GREEDY, start
from .prompts import Case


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
    cases: list[Case],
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
