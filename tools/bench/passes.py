"""What a verify pass costs, by its rows and its context.

No prompt is read, which would take minutes. The KV caches are filled with noise instead, as the
time depends on how many keys there are and not on their values.
"""

import time
from collections.abc import Iterable
from dataclasses import dataclass

import mlx.core as mx
import numpy as np

from dflash2_mlx.system.memory import trim_buffer_cache
from dflash2_mlx.target.block import CacheId, Rows
from dflash2_mlx.target.options import CacheOptions
from dflash2_mlx.target.target import Target

CONTEXTS = (1000, 8000, 32_000)
# MLX changes its kernels at or just past each of these, and 12 shows what a part of a tile costs.
_ROWS = (1, 2, 4, 6, 8, 12, 16, 32, 64)
_ROUND_CONTEXT = 1000


@dataclass(frozen=True)
class PassCost:
    context: int
    shape: str  # "chain" or "tree"
    rows: int
    seconds: float  # from the start of building the graph until the logits are there


def fitting_contexts(wanted: Iterable[int], limit: int, repeats: int) -> list[int]:
    """The contexts in order, with those that would pass `limit` cut to a round one within it."""
    # Each pass leaves one row behind, and the last has to fit too.
    longest = max(limit - 2 * len(_ROWS) * (1 + repeats) - max(_ROWS), 1)
    cut = longest - longest % _ROUND_CONTEXT or longest
    return sorted({context if context <= longest else cut for context in wanted})


def pass_costs(target: Target, context: int, repeats: int) -> list[PassCost]:
    """Times each block that this model can verify, in turn, and gives the best of `repeats`.

    The best, because the pass in which a cache grows also copies it.
    """
    verdicts = target.verdicts
    blocks = [("chain", rows) for rows in _ROWS if rows == 1 or not verdicts.fault]
    blocks += [("tree", rows) for rows in _ROWS if rows > 2 and verdicts.takes_trees]
    trim_buffer_cache()  # the last context's buffers are of no use to this one
    target.fill_with_noise(cache := target.new(CacheOptions()), context)
    rounds = [[_timed_pass(target, cache, *block) for block in blocks] for _ in range(1 + repeats)]
    target.free(cache)
    best = map(min, zip(*rounds[1:], strict=True))  # the first round builds the kernels
    return [PassCost(context, *block, seconds) for block, seconds in zip(blocks, best, strict=True)]


def _timed_pass(target: Target, cache: CacheId, shape: str, rows: int) -> float:
    # The tokens differ, or in a mixture of experts the rows would all share the same experts.
    tokens = mx.array(np.random.default_rng(0).integers(0, target.parts.vocab_size, rows, "uint32"))
    parents = [(row - 1) // 2 for row in range(rows)] if shape == "tree" else None
    started = time.perf_counter()
    (verified,) = target.verify([Rows(cache, tokens, parents)], starts_early=rows > 1)
    mx.eval(verified.logits, verified.features)
    seconds = time.perf_counter() - started
    target.keep({cache: [0]})
    target.settle(cache)
    mx.synchronize()  # or keeping the row would run in the next pass's time
    return seconds
