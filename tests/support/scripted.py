"""Drafts that are right for a chosen length, and the comparison with mlx-lm."""

from itertools import cycle
from types import SimpleNamespace

import mlx.core as mx
import mlx_lm
import numpy as np

from dflash2_mlx import stream_generate
from dflash2_mlx.decoding.known_decoders import decoder_for
from dflash2_mlx.drafter.lattice import Lattice
from dflash2_mlx.planning.planner import Plan, Planner
from dflash2_mlx.proposers.dflash import DFlashProposer, DFlashState
from tests.support.soak import sized
from tests.support.tiny import tiny_drafter, tiny_tokenizer

# Every way to plan a block on the host.
PLANNED = [
    {"block_size": 9, "proposal": "tree"},
    {"block_size": 6, "proposal": "auto"},
    {"block_size": "auto"},
    {"block_size": "auto", "proposal": "walk"},
    {"block_size": "auto", "proposal": "tree"},
]


class _TextState(DFlashState):
    tokens = ()

    def observe(self, tokens, features):
        super().observe(tokens, features)
        self.tokens += tuple(tokens)


class Scripted(DFlashProposer):
    """A proposer that knows the texts to come. The real drafter still runs, and is overruled."""

    def __init__(self, model, drafter=None):
        self.drafter = drafter or tiny_drafter()
        super().__init__(model, self.drafter)
        self.decoder = decoder_for(model, self)

    def follow(self, *texts, lengths=None, skill=0.6, **options):
        """Starts afresh, and gives `options` with this as their drafter. A text has its prompt.

        A fixed walk is right for each of `lengths` in turn, and then errs; `offered` lists them.
        Other lattices hold the right token at any rank, or miss it. `outcomes` lists the cycles.
        """
        is_walk = options.get("block_size", "auto") != "auto" and "proposal" not in options
        self._texts, self._skill = texts, skill
        self._lengths = cycle(lengths) if lengths and is_walk else None
        planner = _OnCheapRows(self.depths, self.decoder.target.verdicts.takes_trees)
        self.decoder.drafting.planners = SimpleNamespace(of=lambda *_: planner, save=lambda: None)
        self.offered, self.outcomes = [], planner.outcomes
        return options | {"draft_model": self}

    def new_state(self):
        return _TextState(self.drafter)

    def draft(self, requests, start_device):
        super().draft(requests, start_device)
        script = self._chain if self._lengths else self._lattice
        return [script(*self._coming(*request)) for request in requests]

    def _coming(self, state, anchor, depth, _):
        known = [*state.tokens, anchor]
        text = next((text for text in self._texts if text[: len(known)] == known), [])
        return (text[len(known) :] + [0] * depth)[:depth], len(known)

    def _chain(self, tokens, _):
        right = min(next(self._lengths), len(tokens))
        self.offered.append(right)
        if right < len(tokens):
            tokens[right] ^= 1  # later drafts stay right, and must be refused all the same
        return Lattice(mx.array(tokens, mx.uint32)[:, None], mx.zeros((len(tokens), 1, 1)))

    def _lattice(self, tokens, position):
        random = np.random.default_rng(position)
        best = np.clip(random.normal(self._skill, 0.15, len(tokens)), 0.02, 0.97)[:, None]
        chances = np.hstack([best, (1 - best) * [[0.4, 0.2, 0.1, 0.3]]])  # the last: none of them
        candidates = [
            [token if slot == right else (token ^ slot + 1) % 260 for slot in range(4)]
            for token, right in (
                (t, random.choice(5, p=p)) for t, p in zip(tokens, chances, strict=True)
            )
        ]
        scores = np.repeat(np.log(chances[:, None, :4]), 4, axis=1)
        return Lattice(mx.array(candidates, mx.uint32), mx.array(scores, mx.float32))


class _OnCheapRows(Planner):
    """The real planner, told of a machine on which drafts and rows are nearly free."""

    def __init__(self, depths, takes_trees):
        super().__init__(depths, takes_trees)
        self.outcomes = []

    def plan(self, claims):
        plan = super().plan(claims)

        def learn(blocks, emitted, draft_seconds, _):
            self.outcomes += [SimpleNamespace(branches=bool(block.parents)) for block in blocks]
            seconds = 1 + (sum(block.rows for block in blocks) - 1) / 50
            Plan.learn(plan, blocks, emitted, draft_seconds and 0.01, seconds)

        plan.learn = learn
        return plan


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
    """Over every accepted length, and past a sliding window.

    Then the same with trees, and on `auto`. `ours` overrides `options` on our side.
    """
    count = sized(max(24, sum(range(block_size + 1)) + 4), soak=70)
    expected = plain_reply(model, prompt, count, **options)
    scripted, text = Scripted(model), prompt + tokens_of(expected)
    options |= {"block_size": block_size} | (ours or {})

    def reply(**planned):
        following = scripted.follow(text, lengths=range(block_size), **options | planned)
        return list(stream_generate(model, tiny_tokenizer(), prompt, count, **following))

    assert_same_reply(got := reply(), expected, tolerance)
    assert set(scripted.offered) == set(range(block_size))
    flags = [False] + [flag for right in scripted.offered for flag in [True] * right + [False]]
    assert [response.from_draft for response in got] == flags[:count]
    assert got[-1].cycles == len(scripted.offered)

    for planned in [PLANNED[0 if trees else 1], PLANNED[2]]:
        assert_same_reply(got := reply(**planned), expected, tolerance)
        assert got[-1].acceptance_length > 1.5
        assert any(outcome.branches for outcome in scripted.outcomes) == trees
