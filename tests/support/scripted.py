"""Drafts that are right for a chosen length, and the comparison with mlx-lm."""

from contextlib import contextmanager
from itertools import cycle
from unittest.mock import patch

import mlx_lm
import numpy as np

from dflash2_mlx import stream_generate
from dflash2_mlx.decoding import forecasting
from dflash2_mlx.decoding.drafting import Drafting
from dflash2_mlx.decoding.forecast import HostLattice
from dflash2_mlx.decoding.forecasting import Forecasting
from dflash2_mlx.sampling.proposal import Proposal
from tests.support.simulation import synthetic_lattices
from tests.support.tiny import tiny_drafter, tiny_tokenizer

# Every way to plan a block on the host.
PLANNED = [
    {"block_size": 9, "proposal": "tree"},
    {"block_size": 6, "proposal": "auto"},
    {"block_size": "auto"},
    {"block_size": "auto", "proposal": "walk"},
    {"block_size": "auto", "proposal": "tree"},
]


@contextmanager
def scripted_drafts(reply, lengths):
    """Each block follows `reply` for the next of `lengths`, then errs. The drafter still runs.

    Yields the list of right drafts in each block so far.
    """
    real, lengths, offered = Drafting.walk, cycle(lengths), []

    def walk(self, tokens, drafts):
        real(self, tokens, drafts)
        start = 1 + sum(offered) + len(offered)
        script = (reply[start:] + [0] * drafts)[:drafts]
        right = min(next(lengths), drafts)
        offered.append(right)
        if right < drafts:
            script[right] ^= 1  # later drafts stay right, and must be refused all the same
        return Proposal.certain(script)

    with patch.object(Drafting, "walk", walk):
        yield offered


@contextmanager
def scripted_lattices(text, skill=0.6):
    """For trees and `auto`: lattices that hold `text` at any rank, or miss it, and a machine on
    which rows are nearly free. The drafter still runs. Yields each cycle's (proposal, emitted)."""
    real_lattice, real_learn, cycles = Drafting.host_lattice, Forecasting.learn, []
    lattice_at = synthetic_lattices(text, lambda _: skill)

    def host_lattice(self, tokens, depth):
        real_lattice(self, tokens, depth)
        lattice = lattice_at(len(tokens), depth)
        # Decoys become distinct tokens of the vocabulary.
        rows = zip(lattice.candidates, text[len(tokens) :] + [0] * depth, strict=False)
        candidates = [
            [t if c == t else t ^ (n + 1) % 256 for n, c in enumerate(row)] for row, t in rows
        ]
        return HostLattice([[c % 260 for c in row] for row in candidates], lattice.probabilities)

    def learn(self, tokens, emitted, proposal, seconds):
        cycles.append((proposal, emitted))
        real_learn(self, tokens, emitted, proposal, 1 + len(proposal) / 50)

    with (
        patch.object(Drafting, "host_lattice", host_lattice),
        patch.object(Forecasting, "learn", learn),
        patch.object(forecasting, "perf_counter", lambda: 0.0),
    ):
        yield cycles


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


def assert_equals_mlx_lm(
    model, prompt, ours=None, block_size=5, tolerance=2e-4, trees=True, **options
):
    """Over 70 tokens and every accepted length. `ours` overrides `options` on our side.

    Then the same with trees, and on `auto`.
    """
    expected = plain_reply(model, prompt, 70, **options)
    options |= {"draft_model": tiny_drafter(), "block_size": block_size} | (ours or {})
    with scripted_drafts(tokens_of(expected), range(block_size)) as offered:
        got = list(stream_generate(model, tiny_tokenizer(), prompt, 70, **options))
    assert_same_reply(got, expected, tolerance)
    assert set(offered) == set(range(block_size))
    flags = [False] + [flag for right in offered for flag in [True] * right + [False]]
    assert [response.from_draft for response in got] == flags[:70]
    assert got[-1].cycles == len(offered)

    for planned in [PLANNED[0 if trees else 1], PLANNED[2]]:
        with scripted_lattices(prompt + tokens_of(expected)) as cycles:
            got = list(stream_generate(model, tiny_tokenizer(), prompt, 70, **options | planned))
        assert_same_reply(got, expected, tolerance)
        assert got[-1].acceptance_length > 1.5
        assert any(proposal.parents for proposal, _ in cycles) == trees
