"""A drafter's cycles on the recorded greedy replies, without running the target again."""

import json

import mlx.core as mx

from dflash2_mlx.proposers.dflash import DFlashProposer
from dflash2_mlx.proposers.protocol import DraftRequest
from dflash2_mlx.target.options import CacheOptions
from dflash2_mlx.target.target import Target
from tests.support import DATA
from tests.support.drafting import greedy_path
from tests.support.soak import sized

RECORDED = json.loads((DATA / "small-pair.json").read_text())
_LAYER_IDS = (2, 9, 15, 22, 28)
_PROMPTS = sized(2, soak=len(RECORDED))


class Replay:
    def __init__(self, model):
        self._model, self._features = model, {}

    def cycles(self, drafter, prompts=_PROMPTS):
        """For each prompt, at block 8. The first two are one of arithmetic and one of code."""
        assert drafter.config.target_layer_ids == _LAYER_IDS
        proposer = DFlashProposer(self._model, drafter)
        return [self._cycles(proposer, index) for index in [0, 4, 8, 1, 2, 3, 5, 6, 7][:prompts]]

    def _cycles(self, proposer, index):
        tokens = RECORDED[index]["prompt_tokens"] + RECORDED[index]["tokens"]
        if index not in self._features:
            target = Target(self._model, _LAYER_IDS)
            self._features[index] = target.read(target.new(CacheOptions()), mx.array(tokens))
        state, read, cycles = proposer.new_state(), 0, 0
        anchor = len(RECORDED[index]["prompt_tokens"])
        while anchor < len(tokens) - 1:
            state.observe(tokens[read:anchor], self._features[index][read:anchor])
            drafts = greedy_path(*proposer.draft([DraftRequest(state, tokens[anchor], 7)]))
            right = [a == b for a, b in zip(drafts, tokens[anchor + 1 :], strict=False)]
            read, anchor, cycles = anchor, anchor + [*right, False].index(False) + 1, cycles + 1
        return cycles
