"""The drafter's network on one block."""

import mlx.core as mx

from dflash2_mlx.drafter.context import ContextCache
from dflash2_mlx.kernels.choice import TWINS


def hidden_rows(drafter, block, features, context=None, kernels=TWINS):
    context = context or ContextCache(drafter.config.windows)
    return drafter(block, [len(block)], [features], [context], kernels)


def lattice_of(drafter, hidden, head, anchor, kernels=TWINS):
    return drafter.lattices(hidden, head, [anchor], [len(hidden)], [None], kernels)[0]


def greedy_path(lattice, kernels=TWINS):
    no_noise, temperatures = mx.zeros(lattice.candidates.shape), mx.ones(len(lattice.candidates))
    return kernels.walk(lattice.scores, lattice.candidates, no_noise, temperatures)[0].tolist()
