"""Sampled output has the target's joint distribution, by seeded chi-square tests."""

from itertools import product

import mlx.core as mx
import numpy as np
import pytest
from mlx_lm import sample_utils

from dflash2_mlx import make_logits_processors, make_sampler, stream_generate
from dflash2_mlx.sampling.noise import Noise, exact_gumbel, gumbel_examples, hashed_gumbel
from dflash2_mlx.sampling.sampler import support_of
from tests.support.graphs import operations
from tests.support.scripted import PLANNED, Scripted, tokens_of
from tests.support.soak import combinations, sized
from tests.support.tiny import OTHER_KINDS, tiny_drafter, tiny_of_kind, tiny_target, tiny_tokenizer

pytestmark = pytest.mark.usefixtures("probed_once")

VOCAB, LENGTH, PROMPT = 4, 4, [1, 2]
REPLIES = sized(250, soak=1000)


def chi_square_z(counts, probabilities):
    """Pearson's statistic as a standard normal (Wilson and Hilferty), rare outcomes pooled."""
    assert counts[probabilities == 0].sum() == 0, "an impossible outcome was sampled"
    expected = probabilities * counts.sum()
    rare = expected < 5
    counts, expected = (np.append(x[~rare], x[rare].sum()) for x in (counts, expected))
    counts, expected = counts[expected > 0], expected[expected > 0]
    freedom = len(counts) - 1
    assert freedom >= 3
    statistic = ((counts - expected) ** 2 / expected).sum()
    spread = 2 / (9 * freedom)
    return ((statistic / freedom) ** (1 / 3) - 1 + spread) / spread**0.5


def exact_joint(model, temp, top_k, penalties):
    """Of every reply, from whole passes without a cache and mlx-lm's own functions."""
    processors = sample_utils.make_logits_processors(**penalties)
    replies = list(product(range(VOCAB), repeat=LENGTH))
    logits = model(mx.array([[*PROMPT, *reply] for reply in replies]))
    joint = np.ones(len(replies))
    for (index, reply), step in product(enumerate(replies), range(LENGTH)):
        row = logits[index, len(PROMPT) - 1 + step][None]
        for processor in processors:
            row = processor(mx.array([*PROMPT, *reply[:step]]), row)
        row = sample_utils.apply_top_k(row, top_k) if top_k else row
        joint[index] *= mx.softmax(row / temp, axis=-1)[0, reply[step]].item()
    return joint


@pytest.mark.parametrize(
    ("ours", "family", "top_k", "penalties", "planned"),
    [
        (True, "qwen3_5", 0, {}, {"block_size": 3}),
        (True, "qwen3", 3, {"presence_penalty": 0.7}, {"block_size": 3}),
        (False, "qwen3", 3, {}, {"block_size": 3}),
        (True, "qwen3", 0, {"presence_penalty": 0.7}, {"block_size": 3, "proposal": "tree"}),
    ],
)
def test_joint_distribution(ours, family, top_k, penalties, planned):
    shape = {"num_hidden_layers": 2, "full_attention_interval": 2}
    model = tiny_target(family, vocab_size=VOCAB, **shape)
    # Three candidates of four, so that some tokens can only come from the target.
    drafter = tiny_drafter(
        vocab_size=VOCAB,
        selector_top_k=3,
        target_layer_ids=[0],
        num_target_layers=2,
        num_hidden_layers=1,
        layer_types=["full_attention"],
    )
    assert_joint_distribution(model, drafter, ours, top_k, penalties, planned)


@pytest.mark.parametrize("kind", OTHER_KINDS)
@pytest.mark.parametrize("planned", sized([{}], soak=[{}, {"proposal": "tree"}]), ids=str)
def test_joint_distribution_of_a_walk_that_samples_as_it_drafts(kind, planned):
    shape = {"vocab_size": VOCAB, "num_hidden_layers": 2, "full_attention_interval": 2}
    model, drafter = tiny_target("qwen3_5", **shape), tiny_of_kind(kind, **shape)
    assert_joint_distribution(model, drafter, True, 0, {}, {"block_size": 3} | planned)


def assert_joint_distribution(model, drafter, ours, top_k, penalties, planned):
    options = {
        "sampler": (make_sampler if ours else sample_utils.make_sampler)(temp=1.3, top_k=top_k),
        "logits_processors": make_logits_processors(**penalties),
        **planned,
    }
    tokenizer, counts, drafted = tiny_tokenizer(), np.zeros((VOCAB,) * LENGTH), 0
    mx.random.seed(0)
    for _ in range(REPLIES):
        reply = list(stream_generate(model, tokenizer, PROMPT, LENGTH, drafter, **options))
        counts[tuple(tokens_of(reply))] += 1
        drafted += sum(response.from_draft for response in reply)

    assert (
        0.15 < drafted / (REPLIES * (LENGTH - 1)) < 0.9
    )  # both acceptance and refusal were common
    joint = exact_joint(model, 1.3, top_k, penalties).reshape(counts.shape)
    assert chi_square_z(counts.ravel(), joint.ravel()) < 3.5
    for others in [(0, 1), (0, 3), (2, 3)]:  # pairs of tokens have fuller cells
        assert chi_square_z(counts.sum(others).ravel(), joint.sum(others).ravel()) < 3.5


@pytest.mark.parametrize(
    "options",
    [
        {"temp": 0.6},
        {"temp": 2.0, "top_p": 0.8},
        {"temp": 1.5, "min_p": 0.2},
        {"temp": 1.0, "min_p": 0.9, "min_tokens_to_keep": 4},
        {"temp": 0.7, "top_p": 0.95, "min_p": 0.02, "top_k": 5},
        {"temp": 3.0, "top_p": 0.7, "top_k": 8},
        {"temp": 1.0, "min_p": 0.9, "min_tokens_to_keep": 4, "top_k": 6},
        {"temp": 1.2, "top_k": 5, "xtc_probability": 0.4, "xtc_special_tokens": [1]},
    ],
)
def test_our_sampler_has_mlx_lms_distribution(options):
    logprobs = mx.log(mx.array([[0.3, 0.2, 0.15, 0.12, 0.08, 0.06, 0.04, 0.03, 0.015, 0.005]]))
    ours = make_sampler(**options, seed=0)
    p = np.array(ours.probabilities(logprobs))[0].astype(np.float64)
    mx.random.seed(0)
    # XTC tosses one coin for a whole call, so its rows would not be independent.
    calls, rows = sized((600, 1) if "xtc_probability" in options else (30, 100), soak=(3000, 1))
    for sampler in (sample_utils.make_sampler(**options), ours):
        draws = np.concatenate([sampler(mx.repeat(logprobs, rows, axis=0)) for _ in range(calls)])
        assert chi_square_z(np.bincount(draws, minlength=10), p) < 3.5
    support = support_of([ours], mx.repeat(logprobs + 3, 3000, axis=0))
    picks = support.best_with(Noise(0).shared_gumbel(support.ids, range(3000)))
    assert chi_square_z(np.bincount(picks.tolist(), minlength=10), p) < 3.5


def test_top_k_keeps_ties_at_the_top_p_bound_and_sorts_no_whole_row():
    logits = mx.concatenate([mx.array([3.0, 2, 2, 2, 1]), mx.full(6395, -20.0)])[None]
    sampler = make_sampler(1.0, top_p=0.5, top_k=5)
    kept = sample_utils.apply_top_p(logits - mx.logsumexp(logits), 0.5) > -mx.inf
    assert mx.array_equal(sampler.probabilities(logits) > 0, kept)
    widths = [
        shape[-1]
        for name, shape in operations(sampler.probabilities, logits)
        if "Sort" in name or "Partition" in name
    ]
    assert max(widths, default=0) <= 320


def test_shared_noise_is_gumbel_and_independent_everywhere():
    tokens = mx.arange(20_000, dtype=mx.uint32)[None]
    noise = np.vstack([Noise(seed).shared_gumbel(tokens, [0, 1, 2**20]) for seed in (0, 1)])
    counts = np.histogram(np.exp(-np.exp(-noise)), bins=50, range=(0, 1))[0]
    assert chi_square_z(counts, np.full(50, 0.02)) < 3.5
    correlations = np.corrcoef(np.vstack([noise[:, 1:], noise[:, :-1]])) - np.eye(12)
    assert np.abs(correlations).max() < 0.03
    some = mx.array([[77, 3], [19_999, 0]], mx.uint32)
    expected = [noise[1, [77, 3]], noise[0, [19_999, 0]]]
    np.testing.assert_allclose(Noise(0).shared_gumbel(some, [1, 0]), expected, atol=1e-5)


def test_the_noise_is_right_in_both_tails_without_log1p():
    call = gumbel_examples()[0]
    exact = np.array(exact_gumbel(*call))
    assert exact.max() > 22.8 and exact.min() < -2.6  # the most and the least that it can be
    np.testing.assert_allclose(hashed_gumbel(*call), exact, atol=1e-5)
    assert "Log1p" not in dict(operations(hashed_gumbel, *call))


def test_compiled_noise_equals_the_plain_one(compiled):
    tokens = mx.arange(20_000, dtype=mx.uint32)[None]
    some = mx.array([[77, 3], [19_999, 0]], mx.uint32)
    fused = mx.compile(hashed_gumbel)(tokens, some[:, :1], some[:, 1:])
    np.testing.assert_allclose(fused, hashed_gumbel(tokens, some[:, :1], some[:, 1:]), atol=1e-4)


@combinations(
    family=["llama", "qwen3_5"], filters=[{}, {"top_k": 9, "top_p": 0.9}, {"xtc_probability": 0.5}]
)
def test_with_a_seed_the_text_is_the_same_however_it_is_drafted(family, filters):
    model, sampler = tiny_target(family), make_sampler(0.9, **filters, seed=3)

    def reply(**options):
        options |= {"sampler": sampler, "exact": False}  # in float32 the seed alone sees to it
        return tokens_of(
            stream_generate(model, tiny_tokenizer(), PROMPT, sized(16, soak=30), **options)
        )

    plain, scripted = reply(block_size=1), Scripted(model)
    own_processor = {"block_size": 5, "logits_processors": [lambda _, logits: logits]}
    for planned in [{"block_size": 2}, {"block_size": 7}, own_processor, *PLANNED]:
        assert reply(**scripted.follow(PROMPT + plain, lengths=[0, 6, 2], **planned)) == plain


def test_seeds():
    model, drafter = tiny_target(), tiny_drafter()

    def reply(sampler):
        return tokens_of(
            stream_generate(model, tiny_tokenizer(), [1], 12, drafter, sampler=sampler)
        )

    seeded, unseeded = make_sampler(1.0, seed=5), make_sampler(1.0)
    assert reply(seeded) == reply(seeded) != reply(make_sampler(1.0, seed=6))
    assert reply(unseeded) != reply(unseeded)
    mx.random.seed(1)
    first = reply(unseeded)
    mx.random.seed(1)
    assert reply(unseeded) == first
