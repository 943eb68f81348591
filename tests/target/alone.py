"""A target with one sequence's cache."""

import mlx.core as mx

from dflash2_mlx.target.caches.cache import TargetCache
from dflash2_mlx.target.caches.options import CacheOptions
from dflash2_mlx.target.target import Target
from tests.support.tiny import random_prompt


class Alone:
    def __init__(self, model, context=0, entries=None, layer_ids=(0, 2)):
        self._target, self.cache = (
            Target(model, layer_ids),
            TargetCache(model, CacheOptions(), entries),
        )
        if context:
            self.read(mx.array(random_prompt(context)))
        mx.eval(self.cache.arrays)

    def read(self, tokens):
        return self._target.read(self.cache, tokens)

    def verify(self, tokens, parents=None):
        return self._target.verify([(self.cache, tokens, parents)])[0]
