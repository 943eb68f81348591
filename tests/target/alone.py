"""A target with one sequence's caches."""

import mlx.core as mx

from dflash2_mlx.target.block import Rows
from dflash2_mlx.target.options import CacheOptions
from dflash2_mlx.target.target import Target
from tests.support.caches import caches_in
from tests.support.tiny import random_prompt


class Alone:
    def __init__(self, model, context=0, entries=None, layer_ids=(0, 2), kernels=None):
        self._target = Target(model, layer_ids, kernels)
        self._handle = self._target.new(CacheOptions(), entries)
        self.cache = caches_in(self._target, self._handle)
        if context:
            self.read(mx.array(random_prompt(context)))
        self._target.settle(self._handle)

    def read(self, tokens):
        return self._target.read(self._handle, tokens)

    def verify(self, tokens, parents=None):
        return self._target.verify([Rows(self._handle, tokens, parents)])[0]

    def keep(self, path):
        self._target.keep({self._handle: path})
