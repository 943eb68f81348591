"""Drafts that are right for a chosen length, and the comparison with mlx-lm."""

from contextlib import contextmanager
from itertools import cycle
from unittest.mock import patch

import mlx_lm
import numpy as np

from dflash2_mlx import stream_generate
from dflash2_mlx.decoding.proposal import Proposal, Proposer
from tests.support.tiny import tiny_drafter, tiny_tokenizer


@contextmanager
def scripted_drafts(reply, lengths):
    """Each block follows `reply` for the next of `lengths`, then errs. The drafter still runs.

    Yields the list of right drafts in each block so far.
    """
    real, lengths, offered = Proposer.propose, cycle(lengths), []

    def propose(self, features, anchor, drafts, *args):
        real(self, features, anchor, drafts, *args)
        start = 1 + sum(offered) + len(offered)
        tokens = (reply[start:] + [0] * drafts)[:drafts]
        right = min(next(lengths), drafts)
        offered.append(right)
        if right < drafts:
            tokens[right] ^= 1  # later drafts stay right, and must be refused all the same
        return Proposal.certain(tokens)

    with patch.object(Proposer, "propose", propose):
        yield offered


def plain_reply(model, prompt, max_tokens, tokenizer=None, **options):
    tokenizer = tokenizer or tiny_tokenizer()
    return list(mlx_lm.stream_generate(model, tokenizer, prompt, max_tokens, **options))


def tokens_of(responses):
    return [response.token for response in responses]


def assert_same_reply(got, expected, tolerance=2e-4):
    assert tokens_of(got) == tokens_of(expected)
    np.testing.assert_allclose(
        np.array([response.logprobs for response in got]),
        np.array([response.logprobs for response in expected]),
        atol=tolerance,
    )


def assert_equals_mlx_lm(model, prompt, ours=None, block_size=5, tolerance=2e-4, **options):
    """Over 70 tokens and every accepted length. `ours` overrides `options` on our side."""
    expected = plain_reply(model, prompt, 70, **options)
    options |= {"draft_model": tiny_drafter(), "block_size": block_size} | (ours or {})
    with scripted_drafts(tokens_of(expected), range(block_size)) as offered:
        got = list(stream_generate(model, tiny_tokenizer(), prompt, 70, **options))
    assert_same_reply(got, expected, tolerance)
    assert set(offered) == set(range(block_size))
    flags = [False] + [flag for right in offered for flag in [True] * right + [False]]
    assert [response.from_draft for response in got] == flags[:70]
    assert got[-1].cycles == len(offered)
