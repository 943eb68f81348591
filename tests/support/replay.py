"""A drafter's cycles on the recorded greedy replies, without running the target again."""

import json

import mlx.core as mx

from dflash2_mlx.decoding.pair import make_pair
from dflash2_mlx.decoding.proposer import Proposer
from dflash2_mlx.target.caches.cache import TargetCache
from dflash2_mlx.target.caches.options import CacheOptions
from dflash2_mlx.target.target import Target
from tests.support import DATA

RECORDED = json.loads((DATA / "small-pair.json").read_text())
_LAYER_IDS = (2, 9, 15, 22, 28)


class Replay:
    def __init__(self, model):
        self._model, self._features = model, {}

    def cycles(self, drafter, prompts=None):
        """For each prompt, at block 8. The first two are one of arithmetic and one of code."""
        assert drafter.config.target_layer_ids == _LAYER_IDS
        pair = make_pair(self._model, drafter)
        return [self._cycles(pair, index) for index in [0, 4, 8, 1, 2, 3, 5, 6, 7][:prompts]]

    def _cycles(self, pair, index):
        tokens = RECORDED[index]["prompt_tokens"] + RECORDED[index]["tokens"]
        if index not in self._features:
            target = Target(self._model, TargetCache(self._model, CacheOptions()), _LAYER_IDS)
            self._features[index] = target.read(mx.array(tokens))
        proposer, read, cycles = Proposer(pair), 0, 0
        anchor = len(RECORDED[index]["prompt_tokens"])
        while anchor < len(tokens) - 1:
            proposer.extend(self._features[index][read:anchor])
            lattice = proposer.lattice(tokens[anchor], 7)
            greedy = (mx.zeros(lattice.candidates.shape), mx.array([1.0]))
            drafts = pair.kernels.walk(lattice.scores, lattice.candidates, *greedy)[0].tolist()
            right = [a == b for a, b in zip(drafts, tokens[anchor + 1 :], strict=False)]
            read, anchor, cycles = anchor, anchor + [*right, False].index(False) + 1, cycles + 1
        return cycles
