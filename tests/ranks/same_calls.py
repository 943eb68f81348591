"""Run on each rank: the same calls on a share, whose results rank 0 compares with one process's.

The arguments are cases, such as `qwen3_5,4-bit,pipeline`. After the family may come `pipeline`,
`4-bit`, `adapter`, `kv-bits`, `exact`, `as-metal` (its rounding), `unequal` (rank 0 has less
memory) and `stored` (the last rank does not probe).
"""

import tests.environment  # noqa: F401

# isort: split
import sys
from contextlib import nullcontext
from itertools import count
from unittest.mock import patch

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx_lm.tuner.utils import linear_to_lora_layers

from dflash2_mlx.ranks.collectives import Collectives
from dflash2_mlx.ranks.division import Division, read_share
from dflash2_mlx.system.blas import use_openblas
from dflash2_mlx.target import target as target_module
from dflash2_mlx.target.block import Rows
from dflash2_mlx.target.image_rows import ImageRows
from dflash2_mlx.target.options import CacheOptions
from dflash2_mlx.target.probe import Verdicts
from dflash2_mlx.target.reading import Chunk
from dflash2_mlx.target.target import Target
from tests.ranks.divisible import divisible_target
from tests.support.rounding import rounding_by_rows
from tests.support.tiny import random_prompt, randomize

TAPS = (0, 2, 3)
TREE = [-1, 0, 0, 1, 2]


def tokens(length, seed):
    return mx.array(random_prompt(length, seed), mx.uint32)


def calls(target, options, verdicts):
    """Yields what rank 0 may use. Nothing here evaluates it."""
    seeds = count()

    def verify(*blocks):
        rows = [
            Rows(cache, tokens(size, next(seeds)), parents) for cache, size, parents, _ in blocks
        ]
        passed = target.verify(rows, starts_early=len(blocks) > 1)
        target.keep({cache: path for cache, *_, path in blocks})
        return [x for each in passed for x in (each.logits, each.features)]

    tree = (5, TREE, [0, 2, 4]) if verdicts.takes_trees else (5, None, [0, 1, 2])
    first, second = target.new(options), target.new(options)
    target.reserve(first, 30)
    target.read(first, tokens(9, 100))  # nobody asks for its features
    image = mx.random.normal((4, target.parts.hidden_size), key=mx.random.key(0))
    yield target.read(first, tokens(8, 101), ImageRows({2: image}))

    paused, layers = [], count()

    def meanwhile():  # at and beside every cut
        if next(layers) < 4:
            paused.extend(verify((first, 3, None, [0, 1])))

    yield target.read(second, tokens(3, 102), meanwhile=meanwhile)
    yield from paused
    verify((second, 4, None, [0, 1, 2, 3]))  # built, and never asked for
    yield from verify((first, *tree))
    if verdicts.packs:
        yield from verify((first, 2, None, [0]), (second, *tree))
    snapshot = target.save(first)
    yield from verify((first, 1, None, [0]))
    yield from verify((target.fork(first, snapshot), 2, None, [0, 1]))


def exact_logits(target, options, blocks):
    """Of the first twelve rows after a prompt, verified in blocks of these sizes."""
    cache, text, found = target.new(options), tokens(20, 1), []
    target.read(cache, tokens(6, 0), chunk=Chunk(6, exact=True))
    for size in blocks:
        (verified,) = target.verify([Rows(cache, text[:size], exact=True)])
        target.keep({cache: range(size)})
        found.append(verified.logits)
        text = text[size:]
    return mx.concatenate(found)[:12]


def check(group, family, *flags):
    def model():
        made = divisible_target(family)
        if "4-bit" in flags:
            nn.quantize(made, 32, 4)
        if "adapter" in flags:
            linear_to_lora_layers(made, 4, {"rank": 2, "scale": 0.1, "dropout": 0.0})
            randomize(made)
        return made

    is_pipeline, rank = "pipeline" in flags, group.rank()
    options = CacheOptions()
    if "kv-bits" in flags:
        options = CacheOptions(kv_bits=8, kv_group_size=32, quantized_kv_start=12)
    room = 10**9 * (3 if "unequal" in flags and rank else 1)
    read_share(share := Division(group, is_pipeline).share(model(), room))
    target = Target(share, TAPS)
    # As if only the last rank had stored verdicts, and those were worse.
    stored = patch.object(target_module, "probe", return_value=Verdicts(None, False, True, True))
    with stored if "stored" in flags and rank == group.size() - 1 else nullcontext():
        verdicts = target.verdicts
    assert verdicts.fault is None, verdicts
    ours = list(calls(target, options, verdicts))
    is_exact = "exact" in flags
    if is_exact:
        assert (fault := target.exact_fault(options)) is None, fault
        stepped, at_once = (exact_logits(target, options, each) for each in ([1, 1, 10], [19]))
    if rank:
        return

    whole = Target(model(), TAPS)
    expected = whole.verdicts._replace(takes_trees=False) if "stored" in flags else whole.verdicts
    assert verdicts == expected, (verdicts, expected)
    if "unequal" in flags:
        assert share.share.layers == range(3, 4)
    # A quantized KV rounds to steps, which makes more of a sum's last bit.
    bound = 0 if is_pipeline else 2e-2 if "kv-bits" in flags else 2e-4
    for got, wanted in reversed(list(zip(ours, calls(whole, options, verdicts), strict=True))):
        np.testing.assert_allclose(np.array(got), np.array(wanted), rtol=0, atol=bound)
    if is_exact:
        assert mx.array_equal(stepped, at_once), "an exact block differs from exact steps"
        if is_pipeline:
            assert mx.array_equal(stepped, exact_logits(whole, options, [12]))


if __name__ == "__main__":
    use_openblas()
    world = mx.distributed.init(strict=True, backend="ring")
    for case in sys.argv[1:]:
        with rounding_by_rows() if "as-metal" in case else nullcontext():
            check(world, *case.split(","))
        print(case, flush=True)
    Collectives(world).gathered(None)  # no rank leaves while another still needs it
