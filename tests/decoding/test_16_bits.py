"""Replies in 16 and 4 bits, on a device that rounds by the number of rows as a Mac does."""

from unittest.mock import patch

import mlx.core as mx
import numpy as np
from mlx_lm.models.cache import make_prompt_cache

from tests.decoding.test_batch import run
from tests.support.rounding import in_precision, rounding_by_rows
from tests.support.scripted import Scripted, plain_reply, tokens_of
from tests.support.soak import SOAK, combinations, sized
from tests.support.tiny import FAMILIES, random_prompt, shallow_pair, tiny_drafter, tiny_target

COUNT = sized(16, soak=60)
# In units of a row's spread. Another row's logits are about 1.4 away.
ROUNDING, NEAR_TIE, ROUTERS_NEAR_TIE = 0.25, 0.3, 0.15


class Following(Scripted):
    """Drafts mlx-lm's text, and takes it up anew wherever a near-tie has led away from it."""

    def _coming(self, state, anchor, depth, rest):
        known = [*state.tokens, anchor]
        if not any(text[: len(known)] == known and text[len(known) :] for text in self._texts):
            self._texts += (known + tokens_of(plain_reply(self.decoder.model, known, 8)),)
        return super()._coming(state, anchor, depth, rest)


def plain_steps(model, prompt, reply):
    """mlx-lm's logits for each token of `reply`, and whether a router was near a tie there."""
    cache, real, margins = make_prompt_cache(model), mx.argpartition, []

    def routing(scores, kth, axis=-1):
        ordered = np.sort(np.array(scores.astype(mx.float32)).ravel())
        margins.append((ordered[kth] - ordered[kth - 1]) / ordered.std())
        return real(scores, kth, axis)

    model(mx.array([prompt[:-1]]), cache=cache)
    with patch.object(mx, "argpartition", routing):
        for token in [prompt[-1], *reply[:-1]]:
            margins.clear()
            logits = model(mx.array([[token]]), cache=cache)[0, 0]
            yield np.array(logits.astype(mx.float32)), min(margins, default=1) < ROUTERS_NEAR_TIE


@combinations(family=FAMILIES, precision=["4 bits", "bfloat16"])
def test_each_token_is_its_own_rows_pick_and_mlx_lms_but_for_near_ties(family, precision):
    is_shallow = not SOAK and "layer_types" not in FAMILIES[family]
    model, drafter = shallow_pair(family) if is_shallow else (tiny_target(family), tiny_drafter())
    in_precision(model, precision)
    # A chain alone, then both in one pass of 17 rows, then a tree alone.
    requests = [
        (random_prompt(9, 1), {"max_tokens": COUNT, "block_size": 5, "proposal": "walk"}),
        (random_prompt(14, 2), {"max_tokens": COUNT, "block_size": 12, "proposal": "tree"}),
    ]
    with rounding_by_rows():
        proposer = Following(model, drafter)
        proposer.follow(skill=0.8)
        assert proposer.decoder.target.verdicts == (None, True, True, True)
        _, replies, sizes = run(proposer.decoder, requests, joins=[0, 2])
        assert set(sizes) == {1, 2}
        assert sum(sizes) < 2 * COUNT / 1.5  # drafts were accepted

        errors = []
        for (prompt, _), reply in zip(requests, replies, strict=True):
            assert len(reply) == COUNT
            steps = plain_steps(model, prompt, [token.id for token in reply])
            for token, (plain, experts_may_differ) in zip(reply, steps, strict=True):
                ours = np.array(token.logits.astype(mx.float32))
                assert token.id == ours.argmax()
                if not experts_may_differ:
                    errors.append((ours - plain).std() / plain.std())
                    assert plain.max() - plain[token.id] < NEAR_TIE * plain.std()
    assert len(errors) > COUNT / 2
    assert 0 < np.median(errors) < ROUNDING / 3
    assert max(errors) < ROUNDING
