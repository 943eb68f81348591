"""Whole generations through the shipped kernels."""

from collections import Counter
from dataclasses import replace

import pytest

from dflash2_mlx import batch_generate, make_sampler
from dflash2_mlx.kernels.choice import METAL, TWINS
from dflash2_mlx.proposers.dflash import DFlashProposer
from tests.metal_on_cpu import kernels_on_cpu
from tests.support.soak import sized
from tests.support.tiny import random_prompt, tiny_drafter, tiny_target, tiny_tokenizer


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
