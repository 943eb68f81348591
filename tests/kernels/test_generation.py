"""Whole generations through the shipped kernels."""

from collections import Counter
from dataclasses import replace

import mlx.core as mx
import pytest

from dflash2_mlx import batch_generate, make_sampler
from dflash2_mlx.kernels import choice, examples
from dflash2_mlx.kernels.choice import METAL, TWINS
from dflash2_mlx.proposers import dflash
from dflash2_mlx.proposers.dflash import DFlashProposer
from dflash2_mlx.proposers.protocol import DraftRequest
from tests.metal_on_cpu import kernels_on_cpu
from tests.support.soak import sized
from tests.support.tiny import random_prompt, tiny_drafter, tiny_target, tiny_tokenizer

from .arrays import assert_close


@pytest.mark.parametrize(
    ("temp", "limits"),
    sized([(0.0, [6]), (4.0, [6, 4, 8])], soak=[(0.0, [20]), (4.0, [20]), (4.0, [9, 4, 12])]),
    ids=str,
)
def test_the_kernels_draft_what_their_twins_draft(temp, limits):
    model = tiny_target("qwen3_5")
    prompts = [random_prompt(20 - 7 * seed, seed) for seed in range(len(limits))]
    proposer = DFlashProposer(model, tiny_drafter())
    options = {"sampler": make_sampler(temp, seed=0), "draft_model": proposer, "block_size": 4}

    def run(kernels):
        paths = []

        def walk(*args):
            path, q = kernels.walk(*args)
            paths.append(path.tolist())
            return path, q

        proposer.kernels = replace(kernels, walk=walk)
        return batch_generate(
            model, tiny_tokenizer(), prompts, None, limits, **options
        ).texts, paths

    expected = run(TWINS)
    with kernels_on_cpu() as launches:
        assert run(METAL) == expected
    assert len(expected[1][0]) == 3 * len(prompts)
    cycles = len(expected[1])
    # Two layers of two sublayers of two sides; the selector's four dispatches.
    ours = Counter(name for name in launches if name.startswith("dflash2_"))
    assert {name: count / cycles for name, count in ours.items()} == {
        "dflash2_convolution": 8,
        "dflash2_top_k": 2,
        "dflash2_pair_scores": 1,
        "dflash2_walk": 1,
    }


@pytest.mark.filterwarnings("error:Metal kernel:RuntimeWarning")
def test_the_drafter_attends_for_a_batch_in_one_launch(monkeypatch, launched):
    model = tiny_target("qwen3")
    drafter = tiny_drafter(head_dim=64, num_attention_heads=2, num_key_value_heads=1)

    def scores_of(proposer, contexts):
        """Of a second draft, whose window begins inside the buffers."""
        requests = [DraftRequest(proposer.new_state(), 5, 3 + n % 4) for n in range(len(contexts))]
        for cycle in (contexts, [2] * len(contexts)):
            for request, rows in zip(requests, cycle, strict=True):
                shape = rows, drafter.fc.weight.shape[1]
                request.state.observe([], mx.random.normal(shape, key=mx.random.key(rows)))
            lattices = proposer.draft(requests)
        return [lattice.scores for lattice in lattices]

    contexts = [40, 1, 15, 3, 20, 7, 9, 30, 17]  # a ninth has a launch to itself, which is MLX's
    expected = scores_of(DFlashProposer(model, drafter), contexts)
    monkeypatch.setattr(choice, "on_metal", lambda: True)
    monkeypatch.setattr(choice, "_twin_is_faster", lambda *_: False)
    monkeypatch.setattr(examples, "_WINDOW", 70)
    monkeypatch.setattr(dflash, "choose_kernels", lambda _: TWINS)
    proposer = DFlashProposer(model, drafter)
    launched.clear()
    for got, scores in zip(scores_of(proposer, contexts), expected, strict=True):
        assert_close(got, scores, atol=1e-3)
    assert launched.count("dflash2_tree_attention") == 2 * len(drafter.layers)
