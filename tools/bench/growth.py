"""How the drafter's time grows with the context. Values do not change it, so features are ones."""

import time
from statistics import median

import mlx.core as mx

from dflash2_mlx.decoding.decoder import Decoder
from dflash2_mlx.proposers.protocol import DraftRequest, ProposerState

_CONTEXTS = (400, 4000)
_ROUNDS, _KEPT_ROWS = 15, 3


def draft_seconds(decoder: Decoder, block_size: int) -> dict[int, float]:
    """A draft's median time at each length of context, with the lengths taken in turn."""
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
