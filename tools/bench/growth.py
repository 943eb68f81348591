"""How the drafter's time grows with the context. Values do not change it, so features are ones."""

import time
from statistics import median

import mlx.core as mx

from dflash2_mlx.decoding.pair import make_pair
from dflash2_mlx.decoding.proposer import Proposer
from dflash2_mlx.loading.load import Loaded

_CONTEXTS = (400, 4000)
_ROUNDS, _KEPT_ROWS = 15, 3


def draft_seconds(loaded: Loaded, block_size: int) -> dict[int, float]:
    """By context: the median of drafts that are made in turn."""
    assert loaded.drafter is not None
    pair = make_pair(loaded.model, loaded.drafter)
    width = len(pair.drafter.config.target_layer_ids) * pair.target.hidden_size
    proposers = {context: Proposer(pair) for context in _CONTEXTS}
    for context, proposer in proposers.items():
        proposer.extend(mx.ones((context, width), pair.target.dtype))
        mx.eval(proposer.catch_up())

    def one_draft(proposer: Proposer) -> float:
        started = time.perf_counter()
        proposer.extend(mx.ones((_KEPT_ROWS, width), pair.target.dtype))
        mx.eval(proposer.lattice(0, block_size - 1).scores)
        return time.perf_counter() - started

    rounds = [[*map(one_draft, proposers.values())] for _ in range(_ROUNDS)]
    return dict(zip(_CONTEXTS, map(median, zip(*rounds, strict=True)), strict=True))
