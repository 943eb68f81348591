"""Replies in 16 and 4 bits, on a device that rounds by the number of rows as a Mac does."""

import mlx.core as mx
import numpy as np
from mlx_lm.models.cache import make_prompt_cache

from tests.decoding.test_batch import run
from tests.support.rounding import in_precision, rounding_by_rows
from tests.support.scripted import Scripted, plain_reply, tokens_of
from tests.support.soak import SOAK, combinations, sized
from tests.support.tiny import FAMILIES, random_prompt, shallow_pair, tiny_drafter, tiny_target

COUNT = sized(16, soak=60)
MIXTURES = [family for family, config in FAMILIES.items() if "num_experts_per_tok" in config]


class Following(Scripted):
    """Drafts mlx-lm's text, and takes it up anew wherever a near-tie has led away from it."""

    def _coming(self, state, anchor, depth, rest):
        known = [*state.tokens, anchor]
        if not any(text[: len(known)] == known and text[len(known) :] for text in self._texts):
            self._texts += (known + tokens_of(plain_reply(self.decoder.model, known, 8)),)
        return super()._coming(state, anchor, depth, rest)


def mlx_lms_logits(model, prompt, reply, rows):
    """`[tokens, vocab]`: what each token of `reply` would be picked from, in passes of `rows`."""
    cache, text = make_prompt_cache(model), mx.array([[prompt[-1], *reply[:-1]]])
    model(mx.array([prompt[:-1]]), cache=cache)
    logits = [model(text[:, at : at + rows], cache=cache)[0] for at in range(0, len(reply), rows)]
    return np.array(mx.concatenate(logits).astype(mx.float32))


def compared(family, precision, **changes):
    """For each token of two replies: how far it is below mlx-lm's pick, and how far its logits are
    from mlx-lm's steps. Then the same distance for mlx-lm's own blocks, which only round."""
    if SOAK or {"layer_types", "hybrid_override_pattern"} & FAMILIES[family].keys():
        model, drafter = tiny_target(family, **changes), tiny_drafter()
    else:
        model, drafter = shallow_pair(family, **changes)
    in_precision(model, precision)
    # A chain alone, and then with a tree in one pass of 17 rows.
    requests = [
        (random_prompt(9, 1), {"max_tokens": COUNT, "block_size": 5, "proposal": "walk"}),
        (random_prompt(14, 2), {"max_tokens": COUNT, "block_size": 12, "proposal": "tree"}),
    ]
    with rounding_by_rows():
        proposer = Following(model, drafter)
        proposer.follow(skill=0.8)
        assert proposer.decoder.target.verdicts == (None, True, True, True)
        _, replies, sizes = run(proposer.decoder, requests, joins=[0, 2])
        texts = [[token.id for token in reply] for reply in replies]
        each = [(prompt, text) for (prompt, _), text in zip(requests, texts, strict=True)]
        steps, blocks = (
            np.concatenate([mlx_lms_logits(model, *own, rows) for own in each]) for rows in (1, 8)
        )
    assert set(sizes) == {1, 2}
    assert sum(sizes) < 2 * COUNT / 1.5  # drafts were accepted

    ours = np.array(mx.stack([t.logits for reply in replies for t in reply]).astype(mx.float32))
    tokens = np.concatenate(texts)
    assert tokens.tolist() == ours.argmax(axis=1).tolist()  # each is the pick of its own row
    gaps = steps.max(axis=1) - steps[range(2 * COUNT), tokens]
    return gaps, abs(ours - steps).max(axis=1), abs(blocks - steps).max(axis=1)


@combinations(family=FAMILIES, precision=["4 bits", "bfloat16"])
def test_each_token_is_mlx_lms_but_for_near_ties(family, precision):
    # With all experts chosen, no router can be near a tie.
    changes = {"num_experts_per_tok": 4} if family in MIXTURES else {}
    gaps, errors, rounding = compared(family, precision, **changes)
    assert 0 < errors.max() < 3 * rounding.max()
    assert gaps.max() < 2 * rounding.max()  # two logits may move towards each other


@combinations(
    family=sized(["qwen3_5_moe"], soak=MIXTURES),
    precision=sized(["4 bits"], soak=["4 bits", "bfloat16"]),
)
def test_where_rounding_flips_experts_the_usual_row_is_as_near_as_mlx_lms_own(family, precision):
    """A flip moves its row, and those after it, by more than any bound on rounding."""
    gaps, errors, rounding = compared(family, precision)
    assert 0 < np.median(errors) < 2 * np.median(rounding)
    assert np.mean(gaps < 2 * np.median(rounding)) > 0.9
